"""A language model with a static cache: its work is delegated, and it reads a prompt and then single tokens."""

from collections import Counter
from functools import cache

import pytest
import torch
from support.decoders import with_static_cache
from support.oracle import arrays, assert_results_match
from support.phone import run_on_phone

import lowtide
from lowtide import compiler

LAYERS = 2
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@cache
def _decoder():
    """The export, and some calls in turn with PyTorch's results."""
    torch.manual_seed(0)
    model, length = (
        with_static_cache(24, num_hidden_layers=LAYERS, vocab_size=200, **SIZES),
        torch.export.Dim("n", max=9),
    )
    spans = [(0, 1), (1, 10), (10, 11), (11, 15), (0, 3), (3, 4)]
    calls = [{"input_ids": torch.randint(200, (1, b - a)), "cache_position": torch.arange(a, b)} for a, b in spans]
    exported = compiler.export(model, None, {"input_ids": {1: length}, "cache_position": {0: length}}, calls[1])
    with torch.no_grad():
        return exported, calls, [arrays(model(**call)) for call in calls]


@pytest.mark.parametrize(("precision", "tolerance"), [("float", 1e-5), ("w8", 0.03), ("w4", 0.3)])
def test_xnnpack_leaves_the_host_only_the_cache_in_each_layer(precision, tolerance):
    exported, calls, expected = _decoder()
    program = lowtide.compile(exported, target="xnnpack", precision=precision)
    report = program.report.to_dict()
    in_layers = Counter(it["operator"] for it in report["fallbacks"] if ".layers." in it["module"])
    assert len(report["partitions"]) == LAYERS + 1 and report["host_kernels"]["aten::index_put_"] == 2 * LAYERS
    assert in_layers.total() <= 2 * LAYERS + 4, in_layers  # the first one makes the positions and the mask
    assert sum(node["op"] == "packed_linear" for node in report["graph"]) == (7 * LAYERS + 1) * (precision != "float")
    on_phone = run_on_phone([(program, call.values()) for call in calls], "mapping")
    for call, with_cache, wanted in zip(calls, on_phone, expected, strict=True):
        for results in (program.run(**call), with_cache):
            assert_results_match(results, wanted, tolerance)


def test_openvino_takes_it_whole():
    from executorch.runtime import Runtime

    exported, calls, expected = _decoder()
    program = lowtide.compile(exported, target="openvino")
    assert not program.report.to_dict()["fallbacks"]
    loaded = Runtime.get().load_program(program.to_bytes())
    method = loaded.load_method("forward")
    for call, wanted in zip(calls, expected, strict=True):
        for results in (program.run(**call), arrays(method.execute(list(call.values())))):
            assert_results_match(results, wanted)
