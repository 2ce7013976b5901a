"""The state layer: the pytree, its stored form, and key derivation."""
