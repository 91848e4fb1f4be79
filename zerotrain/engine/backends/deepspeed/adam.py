"""DeepSpeed's Adam kernels, from zerotrain's cache."""

import functools

import deepspeed
from deepspeed.git_version_info import installed_ops
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

from zerotrain.engine.backends.patching import patch
from zerotrain.runtime import devices
from zerotrain.runtime.kernels import building


def provide_kernel(offloaded: bool) -> str | None:
    """Give DeepSpeedCPUAdam its kernel if `offloaded`, and otherwise FusedAdam. Or return why that cannot be."""
    builder = CPUAdamBuilder() if offloaded else FusedAdamBuilder()
    # DeepSpeed may have been installed with its kernels built.
    needs_toolkit = devices.on_gpu() and not offloaded and not installed_ops.get(builder.name)
    build = building.WithCuda(builder.load) if needs_toolkit else builder.load
    kernel = building.load_kernel(building.kernel_folder("deepspeed", deepspeed.__version__), builder.name, build)
    if isinstance(kernel, str):
        return kernel
    builder._loaded_ops[builder.name] = kernel
    if offloaded:
        _keep_cpu_info()
    return None


@functools.cache
def _keep_cpu_info() -> None:
    """Each DeepSpeedCPUAdam asks who made the CPU, and each answer takes a new process and over a second."""
    import cpuinfo

    patch(cpuinfo, "get_cpu_info", functools.cache(cpuinfo.get_cpu_info))
