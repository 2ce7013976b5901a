"""The cores of this process, and the environment of those that it starts."""

import loky

# For a worker's environment. Several share the cores, so each keeps BLAS and OpenMP to one thread.
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    """The smaller of the CPU affinity and the container's quota."""
    return int(loky.cpu_count())
