"""One suite for every microkernel: in plain vectors on any machine, and as it is wherever it can run."""

import re
from functools import cached_property

import numpy as np
import pytest
from support.c_programs import object_of, run_exported
from support.graphs import Builder
from support.kernels import assert_kernels_match_oracle, assert_matches_oracle, run_executable
from support.microkernels import (
    XEON_WITH_AMX,
    Expanded,
    Layers,
    all_microkernels,
    expanded,
    layers_for,
    name_of,
    prefer,
)
from support.oracle import assert_results_match

from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import BFLOAT16, INT8, INT16
from lowtide.kernels.abi import RUN_TASK
from lowtide.kernels.generate import generate
from lowtide.kernels.link import compile_assembly
from lowtide.kernels.machine.amx import TileMicrokernel
from lowtide.kernels.machine.neon import Neon
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.products import ProductPlan
from lowtide.kernels.processor import host_processor
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.kernels.ssa.builder import module_text
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.self_check import trial_products, trusted

MICROKERNELS = all_microkernels()
HOST = host_processor()


def each(microkernels):
    return pytest.mark.parametrize("microkernel", microkernels, ids=name_of)


def is_used(microkernel, graph, processor):
    plans = [stage.plan for stage in plan_stages(graph, processor) if isinstance(stage.plan, ProductPlan)]
    return any(plan.microkernel.expanded() == microkernel.expanded() for plan in plans)


@each(MICROKERNELS)
def test_its_expansion_gives_the_oracles_results(microkernel, monkeypatch):
    prefer(microkernel, monkeypatch)
    processor = expanded(MICROKERNELS[microkernel])
    graph, inputs = layers_for(microkernel, 0, 18 if microkernel.needs_even_rows else 5)
    assert is_used(microkernel, graph, processor)
    verify_schedule(Schedule.of(choose_steps(plan_stages(graph, processor), processor.model, 2), 2))
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=2e-5)


@each([it for it, owner in MICROKERNELS.items() if isinstance(owner.isa, Neon) or owner.features <= HOST.features])
def test_its_instructions_give_the_oracles_results(microkernel, monkeypatch, tmp_path):
    """Arm's run under emulation."""
    prefer(microkernel, monkeypatch)
    processor = MICROKERNELS[microkernel]
    graph, inputs = layers_for(microkernel, 1, 6)
    assert is_used(microkernel, graph, processor)
    if isinstance(processor.isa, Neon):
        assert_results_match(run_exported(graph, inputs, processor, tmp_path), evaluate(graph, inputs), 2e-5)
    else:
        assert_kernels_match_oracle(graph, inputs, processor, tolerance=2e-5)


@each([it for it in MICROKERNELS if not it.has_plain_lanes])
def test_a_matrix_instruction_takes_any_number_of_rows_at_run_time(microkernel, monkeypatch):
    prefer(microkernel, monkeypatch)
    builder, length = Layers(0, microkernel), Symbol("length", 1, 100)
    tokens, image = builder.operand(1, 100, 70), builder.operand(1, 64, 3, 100)
    sequence = builder.layer(ops.Linear(), tokens, 40, 70)
    filtered = builder.layer(ops.Conv((Sliding(3, pad=(1, 1)),) * 2), image, 20, 64, 3, 3)
    inputs = [
        build.placeholder(x.op.label, x.type.with_shape(tuple(length if it == 100 else it for it in x.shape)))
        for x in builder.inputs
    ]
    graph = with_usual_sizes(
        Graph(
            tuple(inputs),
            tuple(y.with_inputs([x, *y.inputs[1:]]) for x, y in zip(inputs, (sequence, filtered), strict=True)),
        )
    )
    processor = expanded(MICROKERNELS[microkernel])
    assert is_used(microkernel, graph, processor)
    executable = Executable(Image.build(graph, processor, 2))
    for size in (1, 2, 3, 5, 15, 16, 17, 33, 100):
        arrays = [builder.arrays[0][:, :size], builder.arrays[1][..., :size]]
        assert_matches_oracle(run_executable(executable, arrays), specialize(graph, {"length": size}), arrays, 2e-5)


@each([it for it in MICROKERNELS if it.most_wide_terms > 3000])
def test_the_largest_products_of_16_bits_do_not_overflow(microkernel):
    x = build.placeholder("x", TensorType((8, 3000), INT16, Quant(INT16, (1.0,))))
    weight = build.constant(np.full((32, 3000), -128), quant=Quant(INT8, (1.0,)))
    graph, processor = Graph((x,), (Node(ops.Linear(), [x, weight]),)), expanded(MICROKERNELS[microkernel])
    assert is_used(microkernel, graph, processor)
    assert_kernels_match_oracle(graph, [np.full(x.shape, -32768, INT16)], processor)


@each([it for it in MICROKERNELS if it.left == BFLOAT16])
def test_infinities_and_nans_stay_in_their_own_rows_and_groups(microkernel, monkeypatch):
    """Neither the terms that fill up a step nor the gaps between joined groups may meet one."""
    prefer(microkernel, monkeypatch)
    builder = Layers(0, microkernel)
    rows = builder.layer(ops.Linear(), builder.operand(32, 37), 16, 37)
    groups = builder.layer(ops.Conv((Sliding(1),), 4), builder.operand(1, 16, 32), 8, 4, 1)
    graph, inputs = builder.finish(rows, groups)
    inputs[0][3, 0], inputs[0][9, 36], inputs[1][0, 5, 7], inputs[1][0, 0, 20] = np.nan, np.inf, np.nan, -np.inf
    assert_kernels_match_oracle(graph, inputs, expanded(MICROKERNELS[microkernel]), tolerance=2e-5)


class Transposing(TileMicrokernel):
    """A unit that takes its right operand the other way round."""

    pack = TileMicrokernel.__base__.pack


@pytest.mark.parametrize("unit", [TileMicrokernel, Transposing])
def test_a_matrix_unit_is_trusted_only_if_it_agrees_with_plain_vectors(unit):
    class Machine(Expanded):
        @cached_property
        def microkernels(self):
            plain = expanded(XEON_WITH_AMX).microkernels
            return [unit(**vars(it)) if it.needs_even_rows and not self.expands else it for it in plain]

    processor = Machine(HOST.triple, HOST.cpu, HOST.features | {"amx-tile"}, other=XEON_WITH_AMX)
    processor.isa.matrix_unit = {"amx-tile"}
    assert (trusted(processor, trial_products()[0]) == processor) == (unit is TileMicrokernel)


def test_each_kernel_configures_its_tiles_and_releases_them():
    generated = generate(trial_products()[0], XEON_WITH_AMX, threads=2)
    text = compile_assembly(module_text(generated.functions, generated.declarations, RUN_TASK), XEON_WITH_AMX)
    kernels = [re.findall(r"\t(ldtile|tile[a-z]+|tdp\w+|ret)", it) for it in re.split(r"^kernel\w+:", text, flags=re.M)]
    with_tiles = [" ".join(names[: names.index("ret")]) for names in kernels if "tileloadd" in names]
    assert [re.findall("tdp\\w+", it)[0] for it in with_tiles] == ["tdpbusd", "tdpbf16ps"]
    assert all(it.startswith("ldtile tilezero") and it.count("tilerelease") == 1 for it in with_tiles)


def test_exported_code_goes_without_the_matrix_unit():
    graph, without = trial_products()[0], XEON_WITH_AMX.without_matrix_unit()
    assert object_of(graph, XEON_WITH_AMX) == object_of(graph, without)


def test_layers_that_share_a_weight_share_its_panels():
    builder = Builder(0)
    x, weight = builder.input(9, 128), build.constant(builder.normal(128, 128, scale=0.1))
    for _ in range(3):
        x = Node(ops.Linear(), [x, weight, build.constant(builder.normal(128))])
    graph, inputs = builder.finish(x)
    assert generate(graph, HOST, threads=1).weights.size < 2 * weight.data.nbytes
    assert_kernels_match_oracle(graph, inputs)
