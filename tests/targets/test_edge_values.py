"""Elementwise operators and reductions at the ends of their ranges, on each vendor's own kernels, against PyTorch."""

import itertools
import math
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.stock import Function

import lowtide
from lowtide import compiler
from lowtide.errors import InputError
from lowtide.ir.ops.elementwise import BINARY, PARAMETRIC_UNARY, UNARY

TARGETS = ("portable", "xnnpack", "openvino", "tosa")
LOWEST = torch.finfo().min
MAGNITUDES = [
    *(0, 1e-30, 1e-10, 3e-8, 1e-4, 0.01, 0.06, 0.07, 0.1, 0.49999997, 0.5, 1, 1.5, 2.5, 3, 3.3, 6, 9, 16.5, 30, 41),
    *(80, 88.5, 104, 1e3, 1e5, 8388607.5, 3e9, 2e19, 9e26, 1e30, 1e38, -LOWEST),
]
EDGES = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)])


def functions_of(names):
    return {name: getattr(F, name, None) or getattr(torch, name) for name in names.split()}


def moderate(x):
    """PyTorch's own formula overflows beyond these."""
    return x.clamp(-1e37, 1e37) if x.dtype == torch.float32 else x


ONE_OPERAND = {
    **functions_of("sigmoid tanh silu hardsigmoid softplus mish exp expm1 log log1p sqrt rsqrt erf sin cos floor ceil"),
    **functions_of("round trunc leaky_relu elu abs neg sign relu relu6 selu logsigmoid softsign reciprocal"),
    **functions_of("acos asin atan acosh asinh atanh"),
    "hardswish": lambda x: F.hardswish(moderate(x)),
    "gelu": lambda x: F.gelu(moderate(x)),
    "gelu_tanh": lambda x: F.gelu(moderate(x), approximate="tanh"),
    **{f"x ** {power}": partial(torch.pow, exponent=power) for power in (4, -3, 1.5, -0.3)},
    "2 ** x": lambda x: 2**x,
    **{f"x // {divisor}": lambda x, divisor=divisor: moderate(x) // divisor for divisor in (2, 0.1)},
    **{f"x % {divisor}": lambda x, divisor=divisor: moderate(x) % divisor for divisor in (-4, 0.5, 3.3)},
    "floor of a quotient": lambda x: (x.clamp(-99, 99) / 41).floor(),
    "lowest as a mask": lambda x: x.masked_fill(x < 1, torch.finfo(x.dtype).min),
    "through bfloat16": lambda x: x.bfloat16().float(),
    "through float16": lambda x: x.half().float(),
    "to bfloat16": lambda x: x.bfloat16(),
}
TWO_OPERANDS = {
    **functions_of("add sub mul div pow atan2 maximum minimum eq ne lt le gt ge"),
    **{name: lambda a, b, f=f: f(a.clamp(-6e4, 6e4), b) for name, f in functions_of("remainder fmod").items()},
    "floor_div": lambda a, b: a.clamp(-6e4, 6e4) // b,
    "trunc_div": lambda a, b: torch.div(moderate(a), b.clamp(-1e4, 1e4), rounding_mode="trunc"),
    "prelu": lambda a, b: F.prelu(a.expand(-1, b.shape[1]), b[0]),
}
# PyTorch's own error is that large where these come near zero.
ABSOLUTE_ERROR = {"gelu": 2e-6, "gelu_tanh": 2e-6, "hardsigmoid": 1e-7, "sin": 1e-5, "cos": 1e-5}

ALONG_ROWS = {
    **{name: partial(getattr(torch, name), dim=1) for name in ("sum", "mean", "amax", "amin", "argmax", "argmin")},
    **{name: partial(getattr(torch, name), dim=1) for name in ("softmax", "log_softmax", "_safe_softmax", "logsumexp")},
    "max pool": lambda x: F.max_pool1d(x, 2),
    "dilated max pool": lambda x: F.max_pool1d(x, 2, dilation=2),
    "pool indices": lambda x: F.max_pool1d(x[:3], 2, return_indices=True)[1],
    "average pool": lambda x: F.avg_pool1d(x, 3, 2, 1),
    "many bins": lambda x: F.adaptive_avg_pool1d(x[:, :23], 17),
}
MOMENTS = {
    **{name: partial(getattr(torch, name), dim=1) for name in ("std", "var", "norm")},
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "group norm": lambda x: F.group_norm(x.view(len(x), 4, -1), 2),
    "instance norm": lambda x: F.instance_norm(x.view(len(x), 2, -1)),
    "rms norm": lambda x: F.rms_norm(x, x.shape[1:], eps=1e-6),
}
ON_INTEGERS = {
    **functions_of("add sub mul maximum minimum eq lt ge bitwise_and bitwise_xor matmul"),
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in ("neg", "abs", "sign", "sum", "amax", "argmax")
    },
    **{f"to {to}": lambda a, b, to=to: a.to(to) for to in (torch.float32, torch.bfloat16, torch.bool, torch.int32)},
    "where": lambda a, b: torch.where(b > 0, a, b),
    "movement": lambda a, b: torch.cat([F.pad(a.flip(0), (0, 0, 1, 0), value=7), a[[3, 0]]]),
    "power": lambda a, b: a ** (b & 127),
    "floor_div": lambda a, b: a // b.clamp(min=1),
    "remainder": lambda a, b: a % b.clamp(min=1),
    "small comparison": lambda a, b: a.T > 3,
    "comparison of a product": lambda a, b: a * b > 3,
    "clamped": lambda a, b: a.clamp(0, 100) * 2,
    "a scalar to float": lambda a, b: a[8, 0].float(),
}


def all_of(functions):
    return Function(lambda *inputs: {name: function(*inputs) for name, function in functions.items()})


def differences(program, model, inputs, rows=None):
    """A line for each result that is not PyTorch's. With `rows`, errors count beside the typical size in a row."""
    ours, lines = program(*inputs), []
    for name, theirs in model(*inputs).items():
        if theirs.is_floating_point():
            error = {torch.float16: 4e-3, torch.bfloat16: 2e-2}.get(inputs[0].dtype, rows or 2e-5)
            floor = max(ABSOLUTE_ERROR.get(name, 0), 1e-36 if error < 1e-3 else 2e-3 * (name in ABSOLUTE_ERROR) + 2e-7)
            theirs, found = theirs.double().numpy(), ours[name].astype(np.float64)
            if rows and theirs.ndim > 1:
                sizes = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).reshape(len(theirs), -1)
                floor = floor + error * np.quantile(sizes, 0.25, 1).reshape(-1, *[1] * (theirs.ndim - 1))
            wrong = ~np.isclose(found, theirs, error, floor, equal_nan=True)
        else:
            theirs, found = theirs.numpy(), ours[name]
            wrong = found != theirs
        if wrong.any():
            lines.append(f"{name} at {np.argwhere(wrong)[0]}: {found[wrong][:3]} for {theirs[wrong][:3]}")
    return lines


@cache
def elementwise(dtype):
    model = all_of({name: lambda a, b, f=f: f(a) for name, f in ONE_OPERAND.items()} | TWO_OPERANDS)
    limit = torch.finfo(dtype).max
    values = EDGES.clamp(-limit, limit).to(dtype)
    inputs = (values[:, None].clone(), values[None].clone())
    return model, inputs, compiler.export(model, inputs)


def test_the_sweep_has_every_function_of_floats():
    swept = {*ONE_OPERAND, *TWO_OPERANDS, "not", "and", "or", "xor", "left_shift", "right_shift"}
    assert {*UNARY, *PARAMETRIC_UNARY, *BINARY} <= swept


@pytest.mark.parametrize(
    ("target", "dtype"),
    [*itertools.product(TARGETS, (torch.float32, torch.float16)), ("vgf", torch.float32)],
    ids=str,
)
def test_elementwise_operators(target, dtype):
    model, inputs, exported = elementwise(dtype)
    assert differences(lowtide.compile(exported, target=target), model, inputs) == []


@cache
def with_masks_and_nan(dtype):
    names = "sigmoid tanh hardsigmoid softplus mish exp expm1 log sqrt rsqrt erf floor trunc elu abs relu relu6"
    pairs = {name: TWO_OPERANDS[name] for name in ("add", "mul", "maximum", "minimum", "eq", "ne", "lt", "gt", "ge")}
    model = all_of({name: lambda a, b, f=ONE_OPERAND[name]: f(a) for name in names.split()} | pairs)
    values = torch.tensor([-math.inf, math.nan, -2, 0, 0.5, 7] * 3, dtype=dtype)
    inputs = (values[:, None].clone(), values[None].clone())
    return model, inputs, compiler.export(model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_elementwise_operators_on_masks_and_nan(target, dtype):
    model, inputs, exported = with_masks_and_nan(dtype)
    assert differences(lowtide.compile(exported, target=target), model, inputs) == []


@cache
def masked_rows():
    rows = torch.randn(8, 48, generator=torch.Generator().manual_seed(0))
    rows[0, ::3], rows[1, :40], rows[2], rows[3, 5], rows[4, 7] = -math.inf, -math.inf, -math.inf, math.nan, LOWEST
    rows[5] *= 1e30
    rows[6] -= 200
    model = all_of(ALONG_ROWS | {"lowest": lambda x: x.clamp(max=LOWEST).amax(1)})
    return model, (rows,), compiler.export(model, (rows,))


@pytest.mark.parametrize("target", [*TARGETS, "vgf"])
def test_reductions_of_masks_and_nan(target):
    model, inputs, exported = masked_rows()
    if target == "portable":  # its max pool skips NaN, as its page says
        inputs = (inputs[0].nan_to_num(0, math.inf, -math.inf),)
    assert differences(lowtide.compile(exported, target=target), model, inputs, rows=1e-4) == []


@cache
def offset_rows(length):
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    outlier = torch.cat([torch.tensor([1e6]), noise[1:]])
    rows = torch.stack([noise, noise + 1e3, noise - 1e5, noise * 0 + 12345.678, noise * 1e15, noise * 1e-15, outlier])
    model = all_of(MOMENTS)
    return model, (rows,), compiler.export(model, (rows,))


@pytest.mark.parametrize("length", [12, 768, 16368])
@pytest.mark.parametrize("target", TARGETS)
def test_moments_of_rows_with_a_large_mean(target, length):
    """In float64, since PyTorch's own norms lose digits here."""
    model, (rows,), exported = offset_rows(length)
    ours = lowtide.compile(exported, target=target)(rows)
    for name, theirs in model(rows.double()).items():
        np.testing.assert_allclose(ours[name], theirs, rtol=1e-4, atol=1e-4 * (theirs.dim() > 1), err_msg=name)


@cache
def integers(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [0, 1, 3, 100, 46341, 2**24 + 1, 2**32 + 1, 1162261467, 1_700_000_000_123, high // 3, high, low, -1, -5]
    values, model = torch.tensor(values).to(dtype), all_of(ON_INTEGERS)
    inputs = (values[:, None].clone(), values[None].clone())
    return model, inputs, compiler.export(model, inputs)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("target", ["portable", "openvino", "tosa"])
def test_integers(target, dtype):
    model, inputs, exported = integers(dtype)
    assert differences(lowtide.compile(exported, target=target), model, inputs) == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_count_in_floats_is_a_whole_number(target):
    model = all_of(
        {"count": lambda x: x.sum(1).long(), "all": lambda x: x.mean(1) == 1, "row": lambda x: x.sum(1) // 1}
    )
    inputs = (torch.ones(41, 41).tril(),)
    assert differences(lowtide.compile(model, inputs, target), model, inputs) == []


@pytest.mark.parametrize("target", [*TARGETS, "vgf"])
def test_integer_division_by_zero_is_an_error(target):
    a = torch.tensor([7, -3], dtype=torch.int32)
    program = lowtide.compile(Function(lambda a, b: (a + 1) // b), (a, a.clone()), target)
    with pytest.raises(InputError, match="division by zero"):
        program(a, a + 3)


@pytest.mark.parametrize("target", TARGETS)
def test_attention_with_both_kinds_of_mask(target):
    queries, mask = torch.randn(1, 2, 6, 8, generator=torch.Generator().manual_seed(0)), torch.zeros(6, 6)
    mask[:, 3], mask[1], mask[2], mask[2:, 4:] = LOWEST, -math.inf, LOWEST, -math.inf
    model, inputs = all_of({"": lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask)}), (queries, mask)
    assert differences(lowtide.compile(model, inputs, target), model, inputs, rows=1e-4) == []
