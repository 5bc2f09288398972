"""Files that a release saved open, whole, and give the results that they gave then."""

import contextlib
import io
import platform
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lowtide
from lowtide.errors import LowtideWarning
from lowtide.ir.serialize import decode_graph, encode_graph
from lowtide.ir.text import format_graph
from lowtide.runtime.cpu.payloads import read_cpu_method

CPU_INFO = Path("/proc/cpuinfo")
ARCHIVES = sorted(Path(__file__).with_name("released").glob("version_*.zip"))
FILES = [path for archive in ARCHIVES for path in zipfile.Path(archive).iterdir() if path.suffix == ".pte"]


def saved_call(file, model):
    arrays = np.load(io.BytesIO((file.parent / f"{file.stem}.npz").read_bytes()))
    inputs = [arrays[f"input_{index}"].astype(type.dtype) for index, type in enumerate(model.inputs.values())]
    return inputs, [arrays[name] for name in arrays if name.startswith("output")]


@cache
def cpu_graphs():
    return [decode_graph(read_cpu_method(file.read_bytes()).payload) for file in FILES if file.name.startswith("cpu")]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_released_file_opens_and_runs(file):
    saturates = file.stem == "openvino int8" and platform.machine() == "x86_64" and "vnni" not in CPU_INFO.read_text()
    with pytest.warns(LowtideWarning, match="saturate") if saturates else contextlib.nullcontext():
        model = lowtide.load(file.read_bytes())
    target, report = file.name.split()[0], model.report
    assert report.to_dict()["target"] == target and target in str(report) and target in report.to_html()
    inputs, expected = saved_call(file, model)
    is_rounded = report.to_dict()["precision"] != "float" or "float16" in str(model.outputs)
    for actual, wanted in zip(model.run(*inputs), expected, strict=True):
        # Another processor may round a value to the next step.
        share = 0.1 if saturates else 2e-2 if is_rounded else 1e-5
        allowed = share * np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        np.testing.assert_allclose(actual.astype(wanted.dtype), wanted, rtol=0, atol=allowed)


def test_the_released_files_hold_every_op_that_a_release_could_save():
    assert {node.op.name for graph in cpu_graphs() for node in graph.nodes} >= {
        *("arg_reduce", "binary", "broadcast", "cast", "clamp", "concat", "constant", "conv", "gather", "input"),
        *("iota", "linear", "matmul", "normalize", "pad", "pool", "pool_indices", "reduce", "reshape", "resize"),
        *("scatter", "slice", "softmax", "take", "transpose", "unary", "where"),
    }  # fmt: skip


def test_a_migrated_graph_keeps_its_layers_names_and_is_saved_whole():
    for graph in cpu_graphs():
        again = decode_graph(encode_graph(graph))
        assert format_graph(again) == format_graph(graph)
        assert [node.origin for node in again.nodes] == [node.origin for node in graph.nodes]
    assert "layer.0" in {node.origin.module for graph in cpu_graphs() for node in graph.nodes}
