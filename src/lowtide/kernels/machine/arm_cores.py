"""The machine models of 64-bit Arm cores."""

from __future__ import annotations

from dataclasses import replace

from lowtide.kernels.machine.model import MachineModel

_VECTOR_BYTES = 16


def _pipelines(arithmetic: float, loads: float, latency: float = 4) -> MachineModel:
    """From the 128-bit multiply-adds and loads that a core starts in a cycle. Its caches keep pace with its loads."""
    server = MachineModel()
    return MachineModel(
        arithmetic_rate=arithmetic,
        load_rate=loads,
        multiply_add_latency=latency,
        transform_cycles=server.transform_cycles * server.arithmetic_rate / arithmetic,
        private_rate=min(loads * _VECTOR_BYTES, server.private_rate),
        shared_rate=min(loads * _VECTOR_BYTES, server.shared_rate),
    )


def _core(pipelines: MachineModel, nearest: int, ways: int, private: int, shared: int) -> MachineModel:
    """With caches of these sizes, in KiB."""
    return replace(
        pipelines,
        nearest_cache=nearest << 10,
        nearest_ways=ways,
        private_cache=private << 10,
        shared_cache=shared << 10,
    )


# The rates of the Neoverse cores, the A510 and the A57 are those of LLVM's scheduling models, and the other cores take
# their nearest relative's. The A53 and the A55 move 64 bits a cycle in each pipeline.
_LITTLE, _ONE_PIPE = _pipelines(1, 0.5), _pipelines(1, 1, latency=10)
_N1, _N2, _V1 = _pipelines(2, 2), _pipelines(2, 3), _pipelines(4, 3)
# A chip's maker chooses the sizes of the caches, and these are common choices. Where a cluster shares its second level,
# a core counts on a quarter. Nothing here is measured on Arm.
_MODELS = {
    "cortex-a35 cortex-a53": _core(_LITTLE, 32, 4, 128, 512),
    "cortex-a55": _core(_LITTLE, 32, 4, 128, 1024),
    "cortex-a510 cortex-a520": _core(_N1, 32, 4, 128, 1024),
    "cortex-a57": _core(_ONE_PIPE, 32, 2, 512, 2048),
    "cortex-a72": _core(_ONE_PIPE, 32, 2, 256, 1024),
    "cortex-a73": _core(_ONE_PIPE, 64, 16, 256, 1024),
    "cortex-a75": _core(_ONE_PIPE, 64, 16, 256, 2048),
    "cortex-a76 cortex-a77": _core(_N1, 64, 4, 256, 2048),
    "cortex-a78 cortex-a710 cortex-a715 cortex-a720 cortex-a725": _core(_N2, 64, 4, 256, 2048),
    "cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925": _core(_V1, 64, 4, 512, 4096),
    "neoverse-n1": _core(_N1, 64, 4, 1024, 20 << 10),
    "neoverse-n2 neoverse-n3": _core(_N2, 64, 4, 1024, 20 << 10),
    "neoverse-v1 neoverse-v2 neoverse-v3": _core(_V1, 64, 4, 1024, 20 << 10),
    "apple-m1 apple-m2 apple-m3 apple-m4": _core(_V1, 128, 8, 3 << 10, 12 << 10),
}


def arm_model(cpu: str) -> MachineModel:
    return next((model for names, model in _MODELS.items() if cpu in names.split()), MachineModel())
