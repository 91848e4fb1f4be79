"""Simulated CUDA devices for a CPU-only torch. It is test support, and no stand-in for a run on a GPU.

docs/guides/gpu.md says what it shows and what it cannot. Importing this package changes nothing.
"""

GPUS, REPORTS, BUILD_KERNELS = "SIMULATED_GPUS", "SIMULATED_GPU_REPORTS", "SIMULATED_GPU_BUILD_KERNELS"
