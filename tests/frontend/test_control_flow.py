"""Branches, loops, and sizes that depend on values."""

import numpy as np
import pytest
import torch
from support.oracle import arrays, assert_results_match, pytorch_results
from support.stateful import Stateful, assert_streams_match
from torch import cond, nn, while_loop
from torch._higher_order_ops import map as each
from torch._higher_order_ops import scan
from torchvision.ops import nms

import lowtide
from lowtide import compiler
from lowtide.errors import InputError, UnsupportedError
from lowtide.frontend.foreign import torch_runner

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, function, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(width, width), nn.Linear(width, width)
        self.requires_grad_(False)

    def forward(self, x, n):
        return self.function(self, x, n)


def calls(rows=(20, 20, 20), width=5):
    """Values of both signs, all positive and all negative."""
    generator = torch.Generator().manual_seed(0)
    xs = [torch.randn(count, width, generator=generator) for count in rows]
    return [(xs[0], torch.tensor(3)), (xs[1].abs(), torch.tensor(0)), (-xs[2].abs(), torch.tensor(4))]


def assert_matches(model, calls, target="cpu", threads=None, **options):
    exported = compiler.export(model, calls[0], options.pop("dynamic_shapes", None))
    program = lowtide.load(lowtide.compile(exported, target=target, **options).to_bytes(), threads)
    oracle = torch_runner(compiler.import_model(exported)[0])
    has_flow = any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in exported.graph.nodes)
    reference = exported.module(check_guards=False) if has_flow else model  # eagerly, each of those is compiled
    for call in calls:
        with torch.no_grad():
            results = torch.utils._pytree.tree_leaves(reference(*call))
        expected = arrays([torch.as_tensor(it) for it in results])
        assert_results_match(program.run(*call), expected, 1e-4)
        assert_results_match(oracle(*arrays(call)), expected, 1e-4)
    return program


def branches(m, x, n):
    """The branch that is not taken would index out of range."""

    def inner(x):
        return cond(n > 3, lambda x: m.b(x), lambda x: x.t().softmax(1).t().contiguous(), (x,)), x.sum(0) + 1

    y, z = cond(x.sum() > 30, lambda x: (m.a(x).relu(), x.index_select(0, n[None] * 100)[0] * 1), inner, (x,))
    return y + 1, z


@pytest.mark.parametrize("target", ["cpu", "portable", "xnnpack", "openvino"])
def test_branches(target):
    report = assert_matches(Net(branches), calls(), target).report.to_dict()
    assert target != "xnnpack" or len(report["partitions"]) >= 3  # the layers in the branches are delegated


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_branch_on_a_dynamic_size(target):
    model = Net(lambda m, x, n: cond(x.shape[0] > 4, lambda x: m.a(x), lambda x: x * x.shape[0], (x,)))
    shapes = ({0: torch.export.Dim("rows", min=2, max=9)}, None)
    assert_matches(model, calls((6, 3, 9)), target, dynamic_shapes=shapes)


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_a_branch_that_writes_state(target):
    class Chooser(Stateful):
        def choose(self, x):
            return cond(x.sum() > 0, lambda x: self.total.add_(x) * 1, lambda x: x - self.total, (x,))

    model = Chooser("with torch.no_grad():\n y = m.choose(x)", total=torch.ones(3))
    program, total = lowtide.compile(model, (torch.ones(3),), target), np.ones(3, np.float32)
    for value in (1, -1, 2, -3):
        total += max(value, 0)
        np.testing.assert_array_equal(program(np.full(3, value, "f")), total if value > 0 else value - total)


def swapping(m, x, n):
    return while_loop(lambda i, a, b: i < n, lambda i, a, b: (i + 1, b.clone(), m.a(a).tanh() + b), (n * 0, x, -x))


def nested(m, x, n):
    def step(total, row):
        (row,) = while_loop(lambda row: row.abs().sum() > 1, lambda row: (row / 2,), (row,))
        return cond(row[0] > 0, lambda t: m.a(t) + row, lambda t: t - row, (total,)), row * n

    return scan(step, x[0].clone(), x)


LOOPS = {
    "while": swapping,
    "counter": lambda m, x, n: while_loop(lambda i, y: i < 7, lambda i, y: (i + 2, y * i + x[i]), (1, x[0].clone())),
    "scan": lambda m, x, n: scan(
        lambda c, r: (m.a(c + r[0]).tanh(), (c * 2, r[1].sum())), x[0] * 1, (x, -x), reverse=True
    ),
    "map": lambda m, x, n: each(lambda row, n: m.b(row) * n, x, n),
    "nested": nested,
    "same layer outside": lambda m, x, n: while_loop(
        lambda i, y: i < n, lambda i, y: (i + 1, m.a(y)), (n * 0, m.a(x[0].clone()))
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    assert_matches(Net(LOOPS[name]), calls())


def test_threads_share_the_steps_of_a_loop():
    program = assert_matches(Net(swapping, 200), calls(width=200), threads=2)
    call = calls(width=200)[2]
    expected = program.run(*call)
    for _ in range(50):
        assert_results_match(program.run(*call), expected, 1e-6)


def test_large_layers_in_a_branch_in_a_loop():
    """Such layers have stages that pad, transform and attend, and that threads share."""
    model = Net(lambda m, x, n: while_loop(lambda i, x: i < n, lambda i, x: (i + 1, step(i, x)), (n * 0, x))[1])
    model.a, model.b = (nn.Conv2d(32, 32, 3, padding=1, groups=it).requires_grad_(False) for it in (1, 32))

    def attend(x):
        return (nn.functional.scaled_dot_product_attention(*[model.b(x)] * 3) + x).contiguous()

    def step(i, x):
        return cond(i % 2 == 0, lambda x: model.a(x).relu().contiguous(), attend, (x,))

    inputs = [(torch.randn(batch, 32, 23, 29), torch.tensor(steps)) for batch, steps in ((2, 3), (1, 2))]
    assert_matches(model, inputs, threads=2, dynamic_shapes=({0: torch.export.Dim("batch", min=1, max=4)}, None))


def test_a_fault_ends_a_loop():
    model = Net(lambda m, x, n: while_loop(lambda i: x.index_select(0, i).sum() < 100, lambda i: (i + 1,), (n[None],)))
    with pytest.raises(InputError, match="out of range"):
        lowtide.compile(model, calls()[0])(*calls()[0])


def test_a_scan_is_written_out_for_other_targets_and_a_while_loop_is_refused():
    assert not assert_matches(Net(LOOPS["map"]), calls(), "portable").report.to_dict()["fallbacks"]
    with pytest.raises(UnsupportedError, match=r"(?s)while_loop.*compile for cpu"):
        lowtide.compile(Net(swapping), calls()[0], "xnnpack")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_a_loop(layer):
    torch.manual_seed(0)
    model, sizes = layer(3, 7, 2, batch_first=True, bidirectional=True).eval(), {}
    for steps in (10, 1000):
        inputs = (torch.randn(2, steps, 3),)
        program = lowtide.compile(model, inputs)
        sizes[steps] = len(program.to_bytes())
    assert_results_match(program.run(*inputs), pytorch_results(model, inputs))
    assert sizes[1000] < 1.05 * sizes[10]


def test_a_recurrent_layer_of_a_dynamic_length():
    torch.manual_seed(0)
    shapes = ({0: torch.export.Dim("steps", min=1, max=50), 1: torch.export.Dim("batch", min=1, max=4)},)
    model, inputs = (
        nn.LSTM(3, 6, bidirectional=True).eval(),
        [(torch.randn(*size, 3),) for size in ((5, 2), (1, 1), (50, 4))],
    )
    assert_streams_match(model, inputs, "cpu", dynamic_shapes=shapes)
    quantized = lowtide.compile(model, inputs[0], "cpu", "w8", dynamic_shapes=shapes)
    assert_results_match(quantized.run(*inputs[2]), pytorch_results(model, inputs[2]), 0.02)


def bounded(m, x, n):
    count = n.item()
    torch._check(count >= 0)
    torch._check(count <= 4)
    y = x.clone()
    y.narrow(0, count, 2).copy_(x[:2] * 2)
    return torch.ones(count), torch.arange(count) + 1, x[count : count + 2], m.a(x[:count]), y


def twice(m, x, n):
    rows = m.a(x[x[:, 0] > 0])
    return rows[rows > 0].cumsum(0), rows.sum(0), rows.shape[0], torch.zeros_like(rows)


def rewritten(m, x, n):
    y = x.clone()
    y[x[:, 0] > 0] = m.a(x[x[:, 0] > 0])
    return y, x.index_put(torch.where(x < 0), x[x < 0].exp())


def suppressed(m, x, n):
    """The head of a detector such as YOLO."""
    found = m.a(x)
    found = found[x[:, 4] > 0]
    boxes = torch.cat([found[:, :2] - found[:, 2:4].exp(), found[:, :2] + found[:, 2:4].exp()], 1)
    kept = nms(boxes, found[:, 4], 0.4)[:6]
    return boxes[kept], found[kept, 4].sigmoid()


COUNTS = {
    "mask": lambda m, x, n: (x[x > 0] * 2, x.nonzero(), torch.where(x > 1), x[x > 0] + (-x)[x > 0], x[x > 0].mean()),
    "rewritten": rewritten,
    "unique": lambda m, x, n: x.round().unique(return_counts=True),
    "item": lambda m, x, n: (x * (n.item() + 1), x / x.sum().item(), x[n.item() - 1], x[:, n], n.item() // 2),
    "scalars": lambda m, x, n: (
        x.clamp(max=n.item()),
        torch.full((2,), n.item()),
        x.masked_fill(x > 0, x.max().item()),
    ),
    "slices": lambda m, x, n: (x[: n.item()], x[-n.item() - 1 :: 2], x[n.item() * 9 :].sum(0)),
    "bounded": bounded,
    "twice": twice,
    "suppressed": suppressed,
}


@pytest.mark.parametrize("name", COUNTS)
def test_sizes_and_numbers_from_values(name):
    assert_matches(Net(COUNTS[name]), calls())


def test_counts_of_a_dynamic_input():
    shapes = ({0: torch.export.Dim("rows", min=2, max=30)}, None)
    assert_matches(Net(twice), calls((6, 30, 2)), dynamic_shapes=shapes)


def test_a_cache_that_an_item_indexes():
    model = Stateful(
        "m.cache.narrow(0, n.item(), 2).copy_(x[:2]); y = m.cache[m.cache > 0]", "x, n", cache=torch.zeros(6, 5)
    )
    assert_streams_match(model, calls(), "cpu")


@pytest.mark.parametrize("precision", ["int8", "w8"])
def test_the_layers_before_a_count_are_quantized(precision):
    model = Net(lambda m, x, n: m.b(m.a(x).relu()).sigmoid()[x[:, 0] > 0], 64)
    calibration = [(torch.randn(20, 64), torch.tensor(0)) for _ in range(8)]
    program, call = lowtide.compile(model, calibration[0], "cpu", precision, calibration), calls(width=64)[0]
    assert 20 < program.report.to_dict()["accuracy"]["snr_db"] < 80
    assert_results_match(program.run(*call), pytorch_results(model, call), 0.02)


def test_a_model_with_a_branch_and_a_loop_is_quantized():
    def function(m, x, n):
        y = cond(n > 0, lambda x: m.b(x), lambda x: -x, (m.a(x),))
        return m.b(scan(lambda total, row: (m.a(total).tanh() + row, total + 1), y[0] * 1, y)[1])

    model = Net(function)
    program = lowtide.compile(model, calls()[0], "cpu", "int8", calls() * 3)
    assert_results_match(program.run(*calls()[0]), lowtide.compile(model, calls()[0]).run(*calls()[0]), 0.05)


def test_counts_that_the_model_does_not_allow_are_refused():
    x, n = calls()[0]
    with pytest.raises(InputError, match="gives 5, where the model allows 0 to 4"):
        lowtide.compile(Net(bounded), (x, n))(x, torch.tensor(5))
    with pytest.raises(InputError, match="where the model needs"):
        lowtide.compile(Net(lambda m, x, n: x[x > 0] + x[x > 1]), (x, n))(x, n)
    with pytest.raises(UnsupportedError, match=r"torch\._check"):
        lowtide.compile(Net(lambda m, x, n: torch.ones(n.item())), (x, n))
    with pytest.raises(UnsupportedError, match="only the cpu target"):
        lowtide.compile(Net(twice), (x, n), "xnnpack")
