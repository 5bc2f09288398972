"""Sorting, scans, scatters, windows and spectra against PyTorch: on awkward values, at any size, and on each target."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_results_match, pytorch_results
from support.stock import Function
from torch.export import Dim
from torchvision.ops import roi_align

import lowtide
from lowtide.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), **options)


def check(function, *calls, targets=("cpu",), axes=None, tolerance=None):
    """`axes` makes axes of the first input dynamic."""
    shapes = axes and ((axes, *[None] * (len(calls[0]) - 1)),)
    exported = lowtide.compiler.export(Function(function), calls[0], shapes)
    for target in targets:
        program = lowtide.compile(exported, target=target)
        for inputs in calls:
            assert_results_match(program.run(*inputs), pytorch_results(function, inputs), tolerance)


def test_nan_infinities_and_ties_are_ordered_as_in_pytorch():
    def orders(x):
        rising, falling = (x.sort(stable=True, descending=it) for it in (False, True))
        places = [torch.searchsorted(rising[0], x, right=it) for it in (False, True)]
        middles = x.median(1)[0], x.nanmedian(1)[0], x.kthvalue(30)[0], x.quantile(0.3, 1, interpolation="lower")
        return rising, falling, x.topk(9)[0], x.topk(9, largest=False)[0], places, middles, x.cummax(1), x.cummin(1)

    special = torch.tensor([0.0, -0.0, 1, 1, -1, torch.inf, -torch.inf, torch.nan])
    x = torch.stack([special[randn(33).argsort() % count] for count in (8, 7, 5, 2)])
    check(orders, (x,), targets=("cpu", "portable"))


def test_sorts_scans_and_scatters_take_any_length():
    def sequences(x):
        order = x.argsort(1, descending=True)
        ranks = torch.zeros_like(order).scatter(1, order, torch.arange(x.shape[1]).expand_as(order))
        votes = x.new_zeros(4, x.shape[0]).index_add(0, (x[0] > 0).long(), x.T)
        scans = x.cumsum(1), x.cumprod(1), x.logcumsumexp(1), x.cummax(0)
        return x.topk(2), ranks, votes, scans, x.median(1), torch.searchsorted(x.gather(1, order).flip(1), x * 0.9)

    axes = {0: Dim("rows", min=2, max=5), 1: Dim("length", min=2, max=700)}
    check(sequences, (randn(3, 40),), (randn(2, 2),), (randn(5, 700),), targets=("cpu", "portable"), axes=axes)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_a_reducing_scatter(reduce):
    def scatters(x, index, source):
        pairs = [(x, source), ((x * 4).int(), (source * 4).int())]
        return [a.scatter_reduce(1, index, b, reduce, include_self=own) for a, b in pairs for own in (False, True)]

    check(scatters, (randn(3, 5), randn(2, 7).argsort() % 4, randn(3, 8)))


def test_operators_that_are_one_stock_kernel_elsewhere_run_on_cpu():
    def stock(x):
        mask, rows = x > 0, x[:, 0] > 0
        repeats = torch.stack([rows.sum(), (~rows).sum()])
        return (
            x.masked_scatter(mask, -x.T),
            x.index_put((rows,), x[0], accumulate=True),
            x[:2].repeat_interleave(repeats, 0, output_size=len(x)),
            [torch.cdist(x, x * 2, power) for power in (0, 1, 2.5, torch.inf)],
            F.pdist(x),
        )

    check(stock, (randn(5, 4),))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_may_be_empty_or_only_padding(mode):
    def bags(indices, table, offsets):
        return [
            F.embedding_bag(indices, table, offsets, mode=mode, include_last_offset=it, padding_idx=padding)
            for it in (False, True)
            for padding in (2, None)
        ]

    check(bags, (torch.tensor([2, 2, 0, 3, 2, 1, 1]), randn(4, 5), torch.tensor([0, 0, 2, 5, 7])))


@pytest.mark.parametrize("length", [1, 15, 400, 521, 1024, 2 * 1031])
def test_a_transform_of_any_length_has_float32s_accuracy(length):
    def spectra(x, z, fft=torch.fft):
        return fft.rfft(x), fft.irfft(z, length), fft.ifft(z)

    x, z = randn(2, length), randn(2, length, dtype=torch.complex64)
    for ours, exact in zip(
        lowtide.compile(Function(spectra), (x, z))(x, z), spectra(x.double(), z.cdouble()), strict=True
    ):
        assert ours.dtype == (np.complex64 if exact.is_complex() else np.float32)
        assert np.linalg.norm(ours - exact.numpy()) < 1e-6 * exact.norm()


def test_a_long_transform_is_not_quadratic():
    program = lowtide.compile(Function(torch.fft.rfft), (randn(100_003),), "portable")
    assert len(program.to_bytes()) < 150 * 100_003


def test_a_spectrogram_takes_any_length():
    window = torch.hann_window(400)
    calls = [(randn(2, length),) for length in (1000, 640, 3999)]
    check(
        lambda x: x.stft(400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2,
        *calls,
        targets=("cpu", "xnnpack"),
        axes={1: Dim.AUTO(min=640, max=4000)},
    )


def test_weights_in_few_bits_leave_a_spectrum_exact():
    x = randn(3, 256)
    for precision in ("w4", "bfloat16"):
        program = lowtide.compile(Function(torch.fft.rfft), (x,), precision=precision)
        assert_results_match(program.run(x), pytorch_results(torch.fft.rfft, (x,)))


class Spectral(torch.nn.Module):
    """A Fourier layer with complex weights, written through slices, and rotary positions from a complex buffer."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(3, 3, 2, 2, dtype=torch.complex64))
        self.register_buffer("turns", torch.polar(torch.ones(6, 4), randn(6, 4)))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros_like(spectrum)
        kept[..., -2:, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :2, :2], self.weight)
        kept.imag[:, 0] *= 2
        y = torch.fft.irfft2(kept, x.shape[-2:])
        return torch.view_as_real(torch.view_as_complex(y.reshape(2, 3, 6, 4, 2)) * self.turns.conj()).flatten(3)


@pytest.mark.parametrize("decomposed", [False, True])
def test_complex_weights_and_writes(decomposed):
    model, inputs = Spectral(), (randn(2, 3, 6, 8),)
    exported = torch.export.export(model, inputs)
    program = lowtide.compile(exported.run_decompositions() if decomposed else exported)
    assert_results_match(program.run(*inputs), pytorch_results(model, inputs))


def test_what_has_no_complex_form_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"(?s)linalg_eigvals.*complex"):
        lowtide.compile(Function(torch.linalg.eigvals), (randn(3, 3),))


@pytest.mark.parametrize("aligned", [False, True])
def test_regions_are_sampled_as_torchvision_does(aligned):
    x, regions = randn(2, 3, 7, 9), torch.cat([torch.arange(8.0)[:, None] % 2, randn(8, 4).sort()[0] * 9 + 8], 1)

    def bins(samples):
        return lambda x, regions: roi_align(x, regions, (3, 2), 0.5, samples, aligned)

    check(bins(-1), (x, regions))
    check(bins(2), (x, regions), targets=("cpu", "portable"))
    with pytest.raises(UnsupportedError, match="sampling_ratio"):
        lowtide.compile(Function(bins(-1)), (x, regions), "xnnpack")
