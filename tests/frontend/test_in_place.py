"""Writes in place, directly and through views."""

from random import Random

import pytest
import torch
from support.oracle import arrays, assert_graph_matches, assert_results_match, graph_of, pytorch_results

from lowtide.errors import UnsupportedError
from lowtide.frontend.foreign import torch_runner
from lowtide.testing.cases import Case, Data

VIEWS = [
    "{}[1:]", "{}[..., ::2]", "{}[0]", "{}.transpose(0, -1)", "{}.reshape(-1)", "{}.flatten(0, -1)", "{}[None]",
    "{}.contiguous()", "{}.clone()", "{}.float()", "{}.chunk(2, -1)[-1]", "{}.unbind(0)[-1]", "{}.detach()",
    "F.dropout({}, training=False)", "{}.narrow(-1, 0, 1)", "{}.type_as(x)", "{}.half()", "{}.diagonal(1, -1, -2)",
]  # fmt: skip
WRITES = [
    "{}.relu_()",
    "{}.mul_(2)",
    "{}.add_(1)",
    "{}.zero_()",
    "{}.fill_(3)",
    "{}.copy_(x.mean())",
    "{}.unsqueeze_(0)",
]


def random_program(random):
    names, lines = ["t0"], ["t0 = x + 1"]
    for _ in range(8):
        if random.random() < 0.6:
            lines.append(f"t{len(names)} = {random.choice(VIEWS).format(random.choice(names))}")
            names.append(f"t{len(names)}")
        else:
            lines.append(random.choice(WRITES).format(random.choice(names)))
    return Case("views", ("; ".join([*lines, ", ".join(names)]),), (Data((4, 3, 6)),))


def test_random_writes_through_views(subtests):
    random = Random(0)
    cases = [case for case in (random_program(random) for _ in range(100)) if case.is_valid()]
    assert len(cases) > 60
    for case in cases:
        with subtests.test(str(case)):
            model, inputs = case.build()
            assert_graph_matches(graph_of(model, inputs), model, inputs)


def test_writing_to_an_input_leaves_the_example_alone():
    x = torch.tensor([-1.0, 2.0])
    model = torch.nn.ReLU(inplace=True)
    assert_graph_matches(graph_of(model, (x,)), model, (x,))
    assert x.tolist() == [-1, 2]


@pytest.mark.parametrize("write", ["x.as_strided((3, 3), (1, 1)).zero_()", "x.unfold(0, 2, 1)[0].zero_()"])
def test_a_write_that_cannot_be_followed_is_refused(write):
    model, inputs = Case("write", (f"x = x + 1; {write}; x",), (Data((4, 4)),)).build()
    with pytest.raises(UnsupportedError, match=r"aten.zero_.*clone\(\)"):
        graph_of(model, inputs)


@pytest.mark.parametrize("view", ["as_strided((4,), (5,))", "unfold(0, 2, 2)[1]", "unfold(1, 1, 3)", "diagonal(1)"])
def test_a_write_through_a_view_that_shows_each_cell_once(view):
    model, inputs = Case("write", (f"x = x + 1; x.{view}.mul_(3); x",), (Data((4, 4)),)).build()
    assert_graph_matches(graph_of(model, inputs), model, inputs)


def written_at_any_length(view):
    model, inputs = Case("write", (f"x = x + 1; n = x.shape[0]; x.{view}[1:].mul_(3); x",), (Data((6, 4)),)).build()
    return graph_of(model, inputs, ({0: torch.export.Dim.DYNAMIC(min=4, max=9)},)), model


@pytest.mark.parametrize(
    "view", ["as_strided((n,), (0,))", "as_strided((n, 2), (1, 1))", "as_strided((3,), (n - 4,))", "unfold(0, 2, 1)"]
)
def test_a_write_through_a_dynamic_view_that_may_repeat_a_cell_is_refused(view):
    with pytest.raises(UnsupportedError, match=r"aten.mul_.*clone\(\)"):
        written_at_any_length(view)


@pytest.mark.parametrize("view", ["as_strided((n,), (3,), 1)", "as_strided((3,), (n,))"])
def test_a_write_through_a_dynamic_run_of_cells(view):
    graph, model = written_at_any_length(view)
    for rows in (4, 9):
        inputs = (torch.randn(rows, 4),)
        assert_results_match(torch_runner(graph)(*arrays(inputs)), pytorch_results(model, inputs))


HIDDEN_VIEWS = [
    "torch.einsum('ii->i', y)", "torch.einsum('ij->ji', y)", "torch.einsum('ij', y)", "torch.einsum('ij,jk', y, z)",
    "torch.atleast_3d(y)", "torch.atleast_2d(z, y)[1]", "torch.broadcast_tensors(z[0], y)[1]",
    "torch.broadcast_tensors(y[0], y[1])[1]", "torch.meshgrid(z[0, :1], y[1], indexing='ij')[1]",
    "torch.cartesian_prod(y[0])", "y.sum_to_size(4, 4)", "y.hsplit(2)[1]", "y.movedim((0, 1), (1, 0))", "y.mH",
    "torch.linalg.diagonal(y)", "y.unsafe_chunk(2)[1]", "y.unsafe_split(2)[1]", "y.conj_physical()", "y.to_dense()",
    "y.tensor_split([1])[1]", "torch.hstack([y])", "F.pad(y, (0, 0))",
]  # fmt: skip


@pytest.mark.parametrize(
    ("view", "start"),
    [*((view, "x + 1") for view in HIDDEN_VIEWS), *((view, "torch.eye(4)") for view in HIDDEN_VIEWS[::4])],
)
def test_views_that_no_schema_declares(view, start):
    source = f"y = {start}; z = x * 2; v = {view}; v.add_(x[0, 0]); before = y * 1; y.mul_(3); before, y, z, v"
    model, inputs = Case("view", (source,), (Data((4, 4)),)).build()
    assert_graph_matches(graph_of(model, inputs), model, inputs)


def test_an_expanded_result_follows_its_base():
    source = "y = x + 1; rows, columns = torch.meshgrid(y, y[1:], indexing='ij'); y.mul_(3); rows * 1, columns * 1"
    model, inputs = Case("view", (source,), (Data((4,)),)).build()
    assert_graph_matches(graph_of(model, inputs), model, inputs)
