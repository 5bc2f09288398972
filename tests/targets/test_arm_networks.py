import numpy as np
import pytest
from support.arm import U55, U85, Lowered
from support.networks import CONVOLUTIONAL, network
from support.oracle import arrays, assert_results_match, graph_of, pytorch_results

from lowtide.runtime.cpu import CpuModel

# Vela 5.2's estimates for ExecuTorch 1.5.1's output, and the share of them that Lowtide's plain int8 must stay under.
PEER_CYCLES = {
    "resnet18": {U55: (22_544_250, 0.96), U85: (11_171_415, 0.92)},
    "mobilenet_v2": {U55: (7_767_416, 0.99), U85: (3_601_723, 0.90)},
}
REPAIRS_SHARE = 0.04  # of the cycles, that the default accuracy may cost on these
SLOW_TO_REPAIR = ("densenet121", "googlenet")


def imported(name, size):
    model, inputs = network(name, size=size)
    return graph_of(model, inputs), arrays(inputs), pytorch_results(model, inputs)


def assert_as_accurate_as_the_cpu_kernels(lowered, expected):
    ours, kernels = (
        np.linalg.norm(y - expected[0]) for (y,) in (lowered.run(), CpuModel(lowered.graph).run(*lowered.inputs))
    )
    assert ours < 2 * kernels


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, "efficientnet_b0", "shufflenet_v2_x1_0"])
def test_a_network_is_one_delegate(name):
    graph, inputs, expected = imported(name, 224 if name in PEER_CYCLES else 32)
    in_float = Lowered(graph, inputs, "tosa:float")
    assert in_float.is_one_delegate
    assert_results_match(in_float.run(), expected, 1e-4)
    for target in (U55, U85):
        lowered = Lowered(graph, inputs, f"{target}:int8", repair=name not in SLOW_TO_REPAIR)
        assert lowered.is_one_delegate
        assert_as_accurate_as_the_cpu_kernels(lowered, expected)
        if name in PEER_CYCLES:
            cycles, share = PEER_CYCLES[name][target]
            plain = Lowered(graph, inputs, f"{target}:int8", repair=False).estimates["cycles"]
            assert cycles / 2 < plain < cycles * share
            assert lowered.estimates["cycles"] < plain * (1 + REPAIRS_SHARE)


def test_mobilenet_runs_on_vulkan_as_on_the_reference_model():
    graph, inputs, _ = imported("mobilenet_v2", 32)
    on_vulkan, reference = (Lowered(graph, inputs, flow, repair=False) for flow in ("vgf:int8", "tosa:int8"))
    assert on_vulkan.is_one_delegate
    np.testing.assert_allclose(on_vulkan.run(), reference.run(), rtol=1e-6)
