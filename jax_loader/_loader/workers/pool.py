from jax_loader._base.pool.backend import Backend  # noqa: F401
