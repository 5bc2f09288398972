"""Products of few columns, each of which takes several lanes."""

import numpy as np
import pytest
from support.graphs import Builder
from support.kernels import assert_kernels_match_oracle, assert_matches_oracle, run_executable
from support.microkernels import Layers, all_microkernels, name_of, prefer, runnable
from support.schedules import assert_same_bits_as_whole_steps

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import FLOAT32
from lowtide.kernels.machine.slim import SlimMicrokernel
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.products import ProductPlan
from lowtide.kernels.plan.slim import spreads
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

OWNERS = {plain: owner for plain, owner in all_microkernels().items() if spreads(owner, plain)}
WIDE = named_processor("x86_64-linux-gnu", "x86-64-v4")


def slim_plans(graph, processor):
    plans = (stage.plan for stage in plan_stages(graph, processor) if isinstance(stage.plan, ProductPlan))
    return [plan for plan in plans if isinstance(plan.microkernel, SlimMicrokernel)]


class SlimLayers(Layers):
    def channels(self):
        return self.choice([16, 24, 48, 64])

    def columns(self):
        quarter = self.microkernel.lanes // 4
        return self.choice([1, quarter, quarter + 1, 2 * quarter, 5 * quarter, 6 * quarter - 1])


@pytest.mark.parametrize("plain", OWNERS, ids=name_of)
def test_any_layer_and_schedule(plain, monkeypatch):
    prefer(plain, monkeypatch)
    builder, processor = SlimLayers(0, plain), runnable(OWNERS[plain])
    graph, inputs = builder.finish(*((builder.convolution if at % 4 else builder.linear)() for at in range(20)))
    assert {plan.microkernel.spread for plan in slim_plans(graph, processor)} == {2, 4}
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=2e-5)
    assert_same_bits_as_whole_steps(graph, inputs, processor, builder)


@pytest.mark.parametrize(("channels", "columns", "groups"), [(8, 8, 13), (4, 4, 8), (1, 2, 12), (24, 24, 2)])
def test_a_value_that_is_not_finite_stays_in_its_group(channels, columns, groups):
    builder, processor = Builder(0), runnable(WIDE)
    y = builder.conv(builder.input(1, channels * groups, 9, 14), columns * groups, [Sliding(3, pad=(1, 1))] * 2, groups)
    graph, (x,) = builder.finish(y)
    x[0, 0, 2, 3], x[0, -1, 7, 13], x[0, channels, 5, 8] = np.nan, np.inf, -np.inf
    assert slim_plans(graph, processor)
    assert_kernels_match_oracle(graph, [x], processor)


def test_any_number_of_rows():
    builder, rows, processor = Builder(0), Symbol("rows", 0, 100), runnable(WIDE)
    x = build.placeholder("x", TensorType((rows, 90), FLOAT32))
    y = build.apply(ops.Linear(), x, build.constant(builder.normal(24, 90)), build.constant(builder.normal(24)))
    graph = Graph((x,), (y,))
    assert slim_plans(with_usual_sizes(graph), processor)
    executable = Executable(Image.build(graph, processor, 2))
    for count in (0, 1, 2, 7, 9, 100):
        inputs = [builder.normal(count, 90)]
        assert_matches_oracle(run_executable(executable, inputs), specialize(graph, {"rows": count}), inputs)
