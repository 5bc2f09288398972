"""Special functions over their whole range, and factorizations of small matrices."""

import numpy as np
import pytest
import torch
from support.oracle import arrays, assert_graph_matches, assert_results_match, graph_of, pytorch_results
from support.stock import Function
from torch import linalg, special

import lowtide
from lowtide.errors import UnsupportedError
from lowtide.ir.evaluate import evaluate

SIZES = torch.cat([torch.logspace(-30, 30, 200), torch.linspace(0, 40, 1201), torch.tensor([1e-42, torch.inf])])
SWEEP = torch.cat([SIZES, -SIZES, torch.tensor([torch.nan])])
# These cross zero, near which their error is bounded absolutely.
CROSSING = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 gammaln digamma"
OTHERS = "erfinv ndtri erfcx i0e i1e i0 i1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k1"


def imported(function, *inputs):
    return evaluate(graph_of(Function(function), inputs), arrays(inputs))


@pytest.mark.parametrize("name", [*CROSSING.split(), *OTHERS.split()])
def test_a_special_function(name):
    function = getattr(special, name)
    (ours,), exact = imported(function, SWEEP), function(SWEEP.double()).float().numpy()
    np.testing.assert_allclose(ours, exact, rtol=2e-5, atol=3e-6 if name in CROSSING.split() else 1e-37)


@pytest.mark.parametrize("order", [1, 2, 5])
def test_polygamma(order):
    x = torch.cat([SIZES[(SIZES > 1e-5) & SIZES.isfinite()], -torch.arange(30) - 0.3])
    (ours,) = imported(lambda x: x.polygamma(order), x)
    np.testing.assert_allclose(ours, x.double().polygamma(order).float(), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_parts_and_neighbours_of_a_float_are_exact(dtype):
    def parts(x, y):
        return *x.frexp(), x.nextafter(y), x.copysign(y.nan_to_num())

    x = torch.cat([SWEEP, 2 ** torch.arange(-149.0, 128)]).to(dtype)
    for y in (x.roll(500), -x):
        for ours, theirs in zip(imported(parts, x, y), parts(x, y), strict=True):
            np.testing.assert_array_equal(ours.astype(np.float32), theirs.float())


def test_a_common_divisor_of_neighbouring_fibonacci_numbers():
    a, b = torch.tensor([7540113804746346429, 0, -12]), torch.tensor([4660046610375530309, 0, 18])
    assert [it.tolist() for it in imported(lambda a, b: (a.gcd(b), b.gcd(a)), a, b)] == [[1, 0, 6]] * 2


def test_small_matrices_are_factored_with_pivots():
    def factors(a, b):
        positive = a @ a.mT + torch.eye(4)
        solutions = linalg.inv(a), linalg.solve(a, b), linalg.solve(a, b.mT, left=False), linalg.matrix_exp(a)
        return solutions, a.det(), a.slogdet(), linalg.lu(b), linalg.qr(b), b.cholesky_solve(linalg.cholesky(positive))

    a, b = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    a[0] = torch.eye(4).roll(1, 0)
    inputs = a, b[..., :3]
    assert_graph_matches(graph_of(Function(factors), inputs), factors, inputs, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(3, 3), (2, 9, 4), (1, 5)])
def test_singular_values_at_any_scale_and_rank(shape):
    def derived(x):
        return linalg.svdvals(x), linalg.pinv(x, rtol=1e-4), linalg.eigvalsh(x.sign().mT @ x)

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    program = lowtide.compile(Function(derived), (x,))
    for values in (x, x * 1e25, x * 1e-25, x * 0, x[..., :1] * x[..., :1, :]):
        assert_results_match(program.run(values), pytorch_results(derived, (values,)), tolerance=2e-5)


def test_a_large_matrix_is_refused_unless_it_is_constant():
    large = torch.eye(65) * 2
    with pytest.raises(UnsupportedError, match="at most 64 rows"):
        graph_of(Function(linalg.inv), (large,))
    assert imported(lambda x: x * linalg.inv(large), large)[0].trace() == 65
