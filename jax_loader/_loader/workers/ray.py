from jax_loader._base.pool.ray import ray_workers  # noqa: F401
