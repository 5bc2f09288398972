"""Damaged, foreign and newer files."""

import contextlib
import struct
from functools import cache
from random import Random

import numpy as np
import pytest
import torch
from support.damage import resealed_damage
from support.stock import Function
from torch import nn

import lowtide
from lowtide.errors import FormatError
from lowtide.formats import container, flat
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.dims import Symbol
from lowtide.ir.serialize import decode_graph, encode_graph
from lowtide.runtime.model import read_report

X = np.ones((1, 2, 4, 4), np.float32)


@cache
def _file(target="cpu"):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), Function(lambda x: (x.amax(), x.relu()))).eval()
    calibration = [(X,)] if target == "tosa" else None
    return lowtide.compile(model, (torch.from_numpy(X),), target, calibration and "int8", calibration).to_bytes()


def test_every_truncation_is_named():
    for length in range(len(_file())):
        with pytest.raises(FormatError, match="truncated"):
            lowtide.load(_file()[:length])


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_flipped_bit_in_any_byte_is_refused(target):
    random = Random(0)
    for position in range(len(_file(target))):
        damaged = bytearray(_file(target))
        damaged[position] ^= 1 << random.randrange(8)
        with pytest.raises(FormatError, match="checksum" if position >= 56 else None):
            lowtide.load(damaged)


def test_foreign_and_newer_files_are_named(tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    newer = memoryview(bytearray(_file()))
    newer[44] += 1
    container.reseal(newer)
    torch.save({}, tmp_path / "weights.pt")
    for content, message in [
        (bytes(newer), "format version 4.*upgrade"),
        (_file().replace(b"ET12", b"ET13"), "ET13.*upgrade"),
        (bytes(serialize_pte_binary(deserialize_pte_binary(_file("portable")))), "Lowtide did not write"),
        ((tmp_path / "weights.pt").read_bytes(), "not a .pte.*zip"),
        (_file() + b"\0", "should have"),
    ]:
        (tmp_path / "model.pte").write_bytes(content)
        with pytest.raises(FormatError, match=f"model.pte: .*{message}"):
            lowtide.load(tmp_path / "model.pte")
    for path in (tmp_path, tmp_path / "absent.pte"):
        with pytest.raises(lowtide.LowtideError, match="cannot read"):
            lowtide.load(path)


@pytest.mark.parametrize(("target", "count"), [("cpu", 150), ("openvino", 150), ("portable", 600)])
def test_damage_behind_a_valid_checksum_is_refused_or_harmless(target, count):
    expected, read = lowtide.load(_file(target)).run(X), 0
    for seed in range(count):
        damaged = resealed_damage(_file(target), seed)
        with contextlib.suppress(lowtide.LowtideError):
            report = read_report(damaged)
            assert "<script>" not in report.to_html() and "\x1b" not in str(report)
            read += 1
            if target != "portable":  # a kernel's arguments are the stock runtime's to judge
                for actual, wanted in zip(lowtide.load(damaged).run(X), expected, strict=True):
                    np.testing.assert_array_equal(actual, wanted)
    assert count / 20 < read < count * 0.7


@pytest.mark.parametrize(("steps", "grow"), [(40, lambda size: (size + size) // 3 + 7), (300, lambda size: size + 1)])
def test_a_dynamic_size_that_unfolds_without_end_is_refused(steps, grow):
    size = Symbol("n", 1, 1 << 30)
    for _ in range(steps):
        size = grow(size)
    x = build.placeholder("x", TensorType((size,), np.dtype(np.int8)))
    with pytest.raises(FormatError, match="dynamic size has at most"):
        decode_graph(encode_graph(Graph((x,), (x,))))


def test_a_flatbuffer_that_unfolds_without_end_is_refused():
    count = 1000
    table = flat.Table(items=flat.Vector(flat.Vector(flat.U8)))
    shared = struct.pack(f"<I{count}I", count, *(4 * (count - index) for index in range(count)))
    data = struct.pack("<I3HxxiI", 12, 6, 8, 4, 8, 4) + shared + struct.pack("<I", count) + bytes(count)
    with pytest.raises(FormatError, match="more than it holds"):
        flat.read(table, memoryview(data))
