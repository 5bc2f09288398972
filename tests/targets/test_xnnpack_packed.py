"""Packed weights on the stock runtime, also with the weights cache on."""

import numpy as np
import pytest
from support.oracle import assert_results_match
from support.phone import SOURCES, run_on_phone
from support.stock import compile_graph

from lowtide.errors import InputError
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.blocks import BlockMatrix, stored_values
from lowtide.ir.dims import Symbol
from lowtide.ir.packed import PackedWeights
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64


def matrix(bits, depth, block, dtype=FLOAT32, signed=False, offsets=False, rows=37, seed=0):
    random, shape = np.random.default_rng(seed), (rows, -(-depth // block))
    steps = np.random.default_rng(0).integers(-8 if bits == 4 else -127, 1 << bits - 1, (rows, depth))
    scales = random.uniform(0.5, 2, shape) * (random.choice([-1, 0, 1], shape) if signed else 1) / 2**bits
    shifts = random.normal(0, 0.2, shape).astype(FLOAT32) if offsets else None
    return BlockMatrix(bits, depth, block, stored_values(steps, bits), scales.astype(dtype), offsets=shifts)


# Each matrix, whether its activations are rounded, and whether XNNPACK has a kernel for that.
LAYERS = {
    "w8": (matrix(8, 77, 77), True, True),
    "w4": (matrix(4, 96, 32, BFLOAT16), True, True),
    "one block": (matrix(4, 32, 32, BFLOAT16), True, True),
    "4 bits by rows": (matrix(4, 50, 50), True, True),
    "long blocks": (matrix(4, 256, 128, FLOAT16), True, True),
    "signed scales": (matrix(4, 64, 32, signed=True), True, True),
    "signed rows": (matrix(8, 40, 40, signed=True), True, True),
    "offsets": (matrix(4, 128, 64, offsets=True), True, True),
    "8 bits on floats": (matrix(8, 33, 33, offsets=True), False, True),
    "4 bits on floats": (matrix(4, 34, 34), False, True),
    "blocks on floats": (matrix(4, 64, 32, offsets=True), False, False),
    "blocks of bytes": (matrix(8, 64, 32), True, False),
    "a short last block": (matrix(4, 45, 16), True, False),
}


def _layer(weights, is_rounded=True, bias=None):
    x = build.placeholder("x", TensorType((Symbol("b", 1, 3), Symbol("n", 1, 40), weights.depth), FLOAT32))
    biases = None if bias is None else build.constant(bias)
    y = PackedWeights(weights).linear(x, biases, weights.depth * is_rounded)
    return compile_graph(Graph((x,), (build.clamp(y, -9),)), "xnnpack")


def _rows(depth):
    random = np.random.default_rng(1)
    return [random.normal(0.3, 1, (*sizes, depth)).astype(FLOAT32) for sizes in ((1, 1), (3, 40), (2, 5), (3, 17))]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_product_with_its_real_weights(name):
    weights, is_rounded, has_kernel = LAYERS[name]
    bias = np.linspace(-3, 3, len(weights.values), dtype=FLOAT32)
    program, inputs = _layer(weights, is_rounded, bias), _rows(weights.depth)
    inputs[1][1, 1] = 0
    layers = [node["partition"] for node in program.report.to_dict()["graph"] if node["op"] == "packed_linear"]
    assert None not in layers and bool(layers) == has_kernel
    for x, with_cache in zip(inputs, run_on_phone([(program, (x,)) for x in inputs], "file"), strict=True):
        results = program.run(x)
        assert_results_match(results, [np.maximum(x @ weights.real().T + bias, -9)], 2e-2 if is_rounded else 1e-5)
        np.testing.assert_array_equal(results, with_cache)


@pytest.mark.parametrize("source", SOURCES)
def test_the_cache_tells_apart_equal_integers_with_other_scales_or_biases(source):
    kinds = [(4, 64, 32, BFLOAT16), (4, 64, 64), (8, 64, 64)]
    biases = [None, np.ones(37, FLOAT32)]
    programs = [_layer(matrix(*kind, seed=seed), bias=bias) for kind in kinds for seed in (0, 1) for bias in biases]
    programs += [_layer(matrix(*kind), is_rounded=False) for kind in kinds[1:]]
    x = _rows(64)[2]
    for program, results in zip(programs, run_on_phone([(it, (x,)) for it in programs], source), strict=True):
        np.testing.assert_array_equal(program.run(x), results)


@pytest.mark.parametrize("kind", [(8, 128, 128), (4, 128, 32, BFLOAT16)], ids=["w8", "w4"])
def test_a_tied_table_is_stored_once_and_stays_packed(kind):
    weights = matrix(*kind, rows=3000)
    packed, tokens = PackedWeights(weights), build.placeholder("tokens", TensorType((Symbol("n", 1, 9),), INT64))
    rows = packed.take(tokens)
    program = compile_graph(Graph((tokens,), (rows, packed.linear(rows, rounding=128))), "xnnpack")
    assert len(program.to_bytes()) < 1.1 * sum(part.nbytes for part in weights.parts)
    assert program.report.to_dict()["memory"]["arena_bytes"] < weights.values.nbytes
    indices = np.array([2999, 0, 17])
    for results in (program.run(indices), *run_on_phone([(program, (indices,))], "file")):
        np.testing.assert_array_equal(results[0], weights.real()[indices])
        assert_results_match(results[1:], [results[0] @ weights.real().T], 2e-2)
    with pytest.raises(InputError):
        program.run(np.array([3000]))


@pytest.mark.parametrize(("bits", "step"), [(4, -8), (4, 7), (8, -127), (8, 127)])
def test_the_largest_products_do_not_saturate(bits, step):
    block, dtype = (32, BFLOAT16) if bits == 4 else (256, FLOAT32)
    values, scales = stored_values(np.full((37, 256), step), bits), np.ones((37, 256 // block), dtype)
    x = build.placeholder("x", TensorType((2, 256), FLOAT32))
    layer = PackedWeights(BlockMatrix(bits, 256, block, values, scales)).linear(x, rounding=256)
    (result,) = compile_graph(Graph((x,), (layer,)), "xnnpack").run(np.repeat(np.float32([[255], [-255]]), 256, 1))
    np.testing.assert_allclose(result, np.repeat([[255 * 256 * step], [-255 * 256 * step]], 37, 1), rtol=1e-6)
