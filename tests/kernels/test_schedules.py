"""Any legal schedule gives the same bits, and the verifier tells legal ones from the rest."""

from dataclasses import replace
from random import Random

import pytest
from support.graphs import Builder, quantized, random_network
from support.kernels import PROCESSORS, assert_kernels_match_oracle
from support.microkernels import multiplying_words
from support.random_graphs import random_graph
from support.schedules import THREADS, assert_same_bits_as_whole_steps, random_steps, whole_step

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Sliding, build, ops
from lowtide.ir.types import INT32
from lowtide.kernels.emit.stages import emit_stage
from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.plan import products
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.tiles import legal_tiles
from lowtide.kernels.schedule.chains import chain_step, channel_slices, longest_chains
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.steps import Step, plain_step
from lowtide.kernels.schedule.verify import ScheduleError, verify_schedule
from lowtide.kernels.ssa.builder import FunctionBuilder

TARGETS = [
    named_processor("x86_64-linux-gnu", "icelake-server"),
    named_processor("x86_64-linux-gnu", "haswell"),
    named_processor("aarch64-linux-gnu", "cortex-a53"),
    named_processor("aarch64-linux-gnu", "cortex-a76"),
]


def winograd_chain(seed):
    builder = Builder(seed)
    sizes = [(builder.randint(9, 20), builder.randint(9, 20)), (7, 8), (4, 9, 10), (60,)][seed // 6 % 4]
    channels = 96 if sizes == (7, 8) else 40
    x = build.clamp(builder.input(builder.choice([1, 2]), channels, *sizes), 0)
    windows = [Sliding(3, pad=(1, 1))] * len(sizes)
    y = builder.conv(x, channels, windows)
    return builder.finish(build.binary("add", builder.conv(y, channels, windows), y))


def mobile_block(seed):
    builder = Builder(seed)
    x = builder.same_conv(builder.input(builder.choice([1, 2]), 3, builder.randint(5, 20), 13), 32, 3)
    y = builder.squeeze_excite(builder.inverted_residual(x))
    return builder.finish(builder.any_pool(y))


def sequence(seed, length):
    """A band of a sequence's rows is cut at tiles, where a band of an image has whole lines."""
    builder = Builder(seed)
    x = builder.input(builder.choice([1, 2]), 8, length)
    for stride in (1, builder.choice([1, 2]), 1):
        x = builder.conv(x, builder.choice([4, 16, 40]), [Sliding(builder.choice([1, 2, 3]), stride)])
    return builder.finish(build.pool("max", x, {2: Sliding(1, 2)}))


def tokens(seed):
    """Steps that work on each row alone, some of which take a vector of rows at a time."""
    builder = Builder(seed)
    rows = builder.choice([(5,), (16,), (37,), (70,), (6, 5), (17, 1)])
    x = builder.input(builder.choice([1, 1, 2]), *rows, builder.choice([3, 24, 40]))
    for _ in range(5):
        axes = (x.rank - 1,)
        match builder.randint(0, 3):
            case 0:
                x = build.binary(
                    "add", build.apply(builder.choice([ops.Normalize(axes, 0.1), ops.Softmax(*axes)]), x), x
                )
            case 1:
                low, high = (build.reduce(kind, x, axes) for kind in ("min", "max"))
                x = build.binary(
                    "mul", build.binary("sub", x, low), build.unary("tanh", build.binary("sub", high, low))
                )
            case 2:
                x = build.apply(ops.Linear(), x, build.constant(builder.normal(21, x.shape[-1], scale=0.2)))
            case _:
                x = builder.over_axes(x)
    return builder.finish(x)


def case(seed):
    if seed % 12 == 2:
        return sequence(seed, 12 + seed % 37)
    if seed % 6 == 0:
        return random_graph(seed)
    if seed % 6 == 1:
        return winograd_chain(seed)
    graph, inputs = mobile_block(seed) if seed % 6 < 4 else random_network(seed, layers=4, largest=20)
    return quantized(graph, inputs) if seed % 5 == 0 else graph, inputs


@pytest.mark.parametrize("seed", range(48))
def test_any_legal_schedule_gives_the_same_bits(seed):
    random = Random(seed)
    assert_same_bits_as_whole_steps(*case(seed), random.choice(list(PROCESSORS.values())), random)


@pytest.mark.parametrize("seed", range(30))
def test_rows_of_tokens_pass_along_a_chain(seed):
    (graph, inputs), processor = tokens(seed), PROCESSORS["host"]
    assert_same_bits_as_whole_steps(graph, inputs, processor, Random(seed))
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(100, 160))
def test_the_chosen_schedule_is_legal(seed):
    random = Random(seed)
    processor, threads = random.choice(TARGETS), random.choice([1, 2, 3, 8])
    # With cheap calls and a small cache, small graphs are cut as large ones would be.
    model = replace(processor.model, private_cache=8 << 10, call_cycles=1, least_shared_cycles=0)
    steps = choose_steps(plan_stages(case(seed)[0], processor), model, threads)
    verify_schedule(Schedule.of(steps, threads))


@pytest.mark.parametrize("seed", [seed for seed in range(200, 236) if seed % 5])
def test_any_legal_tile_is_right(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(products, "choose_tile", lambda *problem: random.choice(list(legal_tiles(*problem))))
    (graph, inputs), processor = case(seed), random.choice(list(PROCESSORS.values()))
    verify_schedule(Schedule.of(random_steps(plan_stages(graph, processor), random), THREADS))
    assert_kernels_match_oracle(graph, inputs, processor, THREADS, tolerance=3e-5)


@pytest.mark.parametrize("length", range(20, 52))
def test_every_band_of_a_sequence_stays_in_its_buffer(length):
    stages = plan_stages(sequence(length, length)[0], TARGETS[length % len(TARGETS)])
    links = max(longest_chains(stages), key=len)
    end = stages.index(links[0].stage) + 1
    assert len(links) > 2
    before, after = (list(map(whole_step, part)) for part in (stages[: end - len(links)], stages[end:]))
    for bands in (2, 3, 5, 8, length):
        verify_schedule(Schedule.of([*before, chain_step(links, bands, None), *after], THREADS))


def assert_every_chain_is_legal(graph, processor):
    stages = plan_stages(graph, processor)
    for end, links in enumerate(longest_chains(stages), 1):
        if links:
            before, after = (list(map(whole_step, part)) for part in (stages[: end - len(links)], stages[end:]))
            for slices in (None, channel_slices(links, 2)):
                verify_schedule(Schedule.of([*before, chain_step(links, 1, slices), *after], THREADS))


@pytest.mark.parametrize("processor", TARGETS, ids=str)
def test_a_slice_of_one_axis_is_not_taken_for_a_slice_of_another(processor):
    """The linear layer's columns are as many as the convolution's channels."""
    builder = Builder(0)
    x = build.transpose(builder.input(1, 2, 256, 8), (0, 2, 1, 3))
    image = build.transpose(builder.input(1, 2, 256, 8), (0, 3, 1, 2))
    y = build.clamp(build.apply(ops.Linear(), x, build.constant(builder.normal(256, 8))), 0)
    total = build.binary("add", y, builder.same_conv(image, 256, 1))
    graph, _ = builder.finish(build.reduce("sum", total, range(4)), build.reduce("max", y, [1]))
    assert_every_chain_is_legal(graph, processor)


@pytest.mark.parametrize("height", [1, 3])
def test_a_task_does_not_read_the_next_image(height):
    builder = Builder(0)
    last, first = (builder.same_conv(builder.input(images, 1, height, 9), 16, 1) for images in (1, 2))
    both = build.concat([first, last], 0)
    graph, _ = builder.finish(builder.same_conv(build.slice_axis(both, 0, 1, 2), 16, 1))
    assert_every_chain_is_legal(Graph(graph.inputs, (build.clamp(last, 0), *graph.outputs)), TARGETS[0])


@pytest.mark.parametrize("seed", range(8))
def test_stages_that_give_or_take_indices(seed):
    builder, processor = Builder(seed), PROCESSORS["host"]
    x = builder.same_conv(builder.input(2, 3, 9, 10), 20, 1)
    window = Sliding(3, 2, pad=(1, 1))
    largest = build.apply(ops.ArgReduce("max", 3), x)
    graph, inputs = builder.finish(
        build.apply(ops.PoolIndices((None, None, window, window)), x),
        build.apply(ops.Scatter(3, 10), build.apply(ops.Gather(3), x, largest), largest),
    )
    assert_same_bits_as_whole_steps(graph, inputs, processor, Random(seed))


@pytest.mark.parametrize("shape", [(1, 96, 28, 28), (2, 50, 23, 9), (1, 40, 1, 500), (3, 21, 37, 19)])
def test_the_mean_of_a_large_image_starts_in_the_chain_that_makes_it(shape):
    builder, processor = Builder(0), PROCESSORS["host"]
    x = build.binary("add", builder.same_conv(builder.input(*shape), shape[1], 3, groups=shape[1]), 1000)
    mean = build.reduce("mean", x, [0, 2, 3] if shape[0] == 3 else [2, 3])
    graph, inputs = builder.finish(mean, builder.same_conv(build.binary("sub", x, mean), 16, 1))
    chains = [[link.stage.name for link in links[:2]] for links in longest_chains(plan_stages(graph, processor))]
    assert (["average pool", "depthwise"] in chains) == (shape[0] < 3 and shape[2] > 1)
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=1e-3)
    assert_kernels_match_oracle(Graph(graph.inputs, (mean,)), inputs, processor, tolerance=1e-6)
    assert_same_bits_as_whole_steps(graph, inputs, processor, builder)


def test_planning_and_scheduling_pack_nothing_and_write_no_code(monkeypatch):
    def forbidden(*_):
        raise AssertionError("too early")

    monkeypatch.setattr(Microkernel, "pack", forbidden)
    monkeypatch.setattr(FunctionBuilder, "__init__", forbidden)
    processor = TARGETS[0]
    stages = plan_stages(graph := mobile_block(0)[0], processor)
    schedule = Schedule.of(choose_steps(stages, processor.model, 2), 2)
    with pytest.raises(AssertionError, match="too early"):
        emit_schedule(graph, schedule, processor)


def test_a_lookup_may_read_any_row_of_its_data():
    builder = Builder(0)
    data, indices = build.clamp(builder.input(9, 20), 0), build.cast(builder.input(5), INT32)
    stages = plan_stages(builder.finish(build.apply(ops.Take(0), data, indices))[0], TARGETS[0])
    steps = [plain_step(stage, dict.fromkeys(stage.axes, 2)) for stage in stages]
    verify_schedule(Schedule.of(steps, 2))
    next(step for step in steps if step.stages[0].output.shape == (9, 20)).tasks.pop()
    with pytest.raises(ScheduleError, match="not written yet"):
        verify_schedule(Schedule.of(steps, 2))


@pytest.fixture
def stages():
    """A copy, a 1x1 convolution, a depthwise one, another 1x1 one, and a copy."""
    builder = Builder(0)
    x = builder.same_conv(builder.input(1, 32, 12, 16), 32, 1)
    y = builder.conv(x, 32, [Sliding(3, pad=(1, 1))] * 2, groups=32)
    stages = plan_stages(builder.finish(builder.same_conv(y, 32, 1))[0], TARGETS[0])
    assert [stage.name.split()[0] for stage in stages] == ["copy", "conv", "depthwise", "conv", "copy"]
    return stages


def assert_refused(steps, problem, arena=None):
    schedule = Schedule.of(steps, 2)
    with pytest.raises(ScheduleError, match=problem):
        verify_schedule(replace(schedule, arena=arena(schedule.arena)) if arena else schedule)


def chained(stages):
    links = list(longest_chains(stages))[3][:3]
    return [whole_step(stages[0]), chain_step(links, 2, None), whole_step(stages[4])]


def test_a_band_without_its_halo_is_refused(stages):
    steps = chained(stages)
    verify_schedule(Schedule.of(steps, 2))
    spans = steps[1].tasks[0][0].spans
    assert spans["rows"] == (0, 7 * 16)
    spans["rows"] = (0, 7 * 16 - stages[1].axes["rows"].granule)
    assert_refused(steps, "task 0 of step 1, depthwise reads what is not written yet")


def test_a_task_buffer_that_is_too_small_is_refused(stages):
    steps = chained(stages)
    steps[1].local[stages[1].output.buffer] -= 1
    assert_refused(steps, "bounds of its task's buffer")


def test_a_missing_barrier_is_refused(stages):
    first, second, *rest = map(whole_step, stages)
    assert_refused([Step(stages[:2], first.tasks + second.tasks), *rest], "only another task has written")


def test_buffers_that_share_a_place_too_soon_are_refused(stages):
    steps = list(map(whole_step, stages))
    assert_refused(steps, "overwrites", lambda arena: replace(arena, offsets=dict.fromkeys(arena.offsets, 0)))
    assert_refused(steps, "region's bounds", lambda arena: replace(arena, size=arena.size // 2))


def test_two_stages_that_write_one_place_are_refused(stages):
    assert_refused(list(map(whole_step, [*stages, replace(stages[-1])])), "another stage has written")


def test_an_unfinished_output_is_refused(stages):
    steps = [plain_step(stage, dict.fromkeys(stage.axes, 2)) for stage in stages]
    steps[-1].tasks.pop()
    assert_refused(steps, "never written")


@pytest.mark.parametrize(("span", "problem"), [((0, 48), "of 32"), ((16, 16), "of 32"), ((8, 32), "cuts a granule")])
def test_an_illegal_span_is_refused(stages, span, problem):
    steps = list(map(whole_step, stages))
    steps[2].tasks[0][0].spans["channels"] = span
    assert_refused(steps, problem)


def test_a_view_that_leaves_its_buffer_is_refused(stages):
    stages[2] = replace(stages[2], output=replace(stages[2].output, offset=1))
    assert_refused(list(map(whole_step, stages)), "a buffer's bounds")


def test_a_kernel_cannot_read_what_its_stage_does_not_declare(stages):
    with pytest.raises(AssertionError, match="has not declared"):
        emit_stage(replace(stages[2], reads=[]), TARGETS[0])


def test_any_legal_schedule_of_winograd_in_integers_gives_the_same_bits():
    builder = Builder(0)
    x = builder.same_conv(builder.input(1, 3, 23, 26), 40, 1)
    graph, inputs = builder.finish(builder.same_conv(builder.same_conv(x, 38, 3), 70, 3))
    graph, processor = quantized(graph, inputs), multiplying_words()
    assert sum(stage.name == "winograd output" for stage in plan_stages(graph, processor)) == 2
    assert_same_bits_as_whole_steps(graph, inputs, processor, Random(0))
