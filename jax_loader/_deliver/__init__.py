"""The deliver layer: this host's rows become sharded `jax.Array`s."""
