"""Calling, saving and loading programs."""

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from support.stock import Function, calls_of
from torch import nn

import lowtide
from lowtide.errors import FormatError, InputError, VendorError
from lowtide.formats import pte
from lowtide.runtime.host_calls import excerpt
from lowtide.targets import TARGETS

RUNNABLE = ("cpu", "portable", "xnnpack", "openvino")
X = np.random.default_rng(0).normal(size=(1, 3, 6, 8)).astype(np.float32)


@cache
def _model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(2)).eval().requires_grad_(False)


@cache
def _program(target):
    return lowtide.compile(_model(), (torch.from_numpy(X),), target)


def _assert_right(result, x=X):
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, _model()(torch.from_numpy(x)), atol=1e-5)


def _python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("target", RUNNABLE)
def test_any_memory_layout_gives_the_same_result(target):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    tensor = torch.from_numpy(X)
    for x in (
        np.asfortranarray(X),
        X.astype(">f4"),
        X.repeat(2, axis=3)[..., ::2],
        X[..., ::-1].copy()[..., ::-1],
        np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
        unaligned,
        tensor.clone().requires_grad_(),
        tensor.contiguous(memory_format=torch.channels_last),
    ):
        _assert_right(_program(target)(x))
    _assert_right(_program(target)(input=X))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X.astype(np.float64),), r"must be float32\[1, 3, 6, 8\], and is float64"),
        ((X.transpose(0, 2, 3, 1),), r"channels last.*transpose\(0, 3, 1, 2\)"),
        ((X[0],), "batch axis"),
        ((X[..., :7],), r"has shape \[1, 3, 6, 7\]"),
        (("photo.png",), "is a str"),
        ((torch.from_numpy(X).to_sparse(),), "no dense array"),
        ((X, X), "2 inputs were given"),
        ((), "missing"),
    ],
)
def test_a_wrong_input_is_named(target, arguments, message):
    with pytest.raises(InputError, match=message):
        _program(target)(*arguments)


class Nested(nn.Module):
    def forward(self, pair, *, gain):
        return {"sum": pair[0] + pair[1], "rest": (pair[0] * gain, None)}


@pytest.mark.parametrize("target", RUNNABLE)
def test_keywords_and_nests_of_bfloat16(target):
    a, b, gain = (torch.full((2,), value, dtype=torch.bfloat16) for value in (1, 2, 5))
    program = lowtide.compile(Nested().eval(), ((a, b),), target, example_kwargs={"gain": gain})
    result = lowtide.load(program.to_bytes())((a, b), gain=gain)
    assert result["sum"].dtype.name == "bfloat16" and result["sum"].tolist() == [3, 3]
    assert result["rest"][0].tolist() == [5, 5] and result["rest"][1] is None


@pytest.mark.parametrize("target", RUNNABLE)
def test_many_threads_get_results_of_their_own(target):
    model, inputs = lowtide.load(_program(target).to_bytes()), [X * scale for scale in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model, inputs))
    expected = _model()(torch.from_numpy(np.concatenate(inputs)))
    np.testing.assert_allclose(np.concatenate(results), expected, atol=1e-3)


@pytest.mark.parametrize("target", RUNNABLE)
def test_the_same_model_gives_the_same_bytes_which_executorch_parses(target):
    again = lowtide.compile(_model(), (torch.from_numpy(X),), target)
    assert again.to_bytes() == _program(target).to_bytes()
    assert len(calls_of(again)) == (3 if target == "portable" else 1)


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_program_outlives_changes_to_its_file_and_its_model(target, tmp_path):
    model, path = nn.Linear(8, 2).eval(), tmp_path / "modèle final.pte"
    program, expected = lowtide.compile(model, (torch.from_numpy(X),), target), model(torch.from_numpy(X)).detach()
    model.weight.data.zero_()
    program.save(path)
    loaded = lowtide.load(path)
    path.write_bytes(b"")
    for runnable in (program, loaded):
        np.testing.assert_allclose(runnable(X), expected, atol=1e-5)
    assert loaded.report.to_dict() == program.report.to_dict()


def test_importing_is_light_and_running_needs_no_torch(tmp_path):
    for target in ("cpu", "openvino"):
        _program(target).save(tmp_path / f"{target}.pte")
    code = """
import sys, lowtide
assert not {"numpy", "torch", "llvmlite"} & sys.modules.keys()
sys.modules["torch"] = sys.modules["executorch"] = None
import numpy as np
for path in sys.argv[1:]:
    print(lowtide.load(path, threads=1)(np.zeros((1, 3, 6, 8), np.float32)).shape)
"""
    result = _python(code, *tmp_path.iterdir())
    assert (result.stdout, result.stderr) == ("(1, 4, 2, 3)\n" * 2, "")


def test_the_stock_runtime_is_quiet(tmp_path):
    _program("xnnpack").save(path := tmp_path / "model.pte")
    code = "import sys, lowtide, numpy; print(lowtide.load(sys.argv[1], 1)(numpy.ones((1, 3, 6, 8), 'f')).shape)"
    result = _python(code, path)
    assert (result.stdout, result.stderr) == ("(1, 4, 2, 3)\n", "")


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
def test_a_failed_save_leaves_the_earlier_file_whole(killed, tmp_path):
    _program("cpu").save(source := tmp_path / "source.pte")
    (path := tmp_path / "model.pte").write_bytes(b"earlier")
    code = f"""
import resource, signal, sys, lowtide
from lowtide.runtime.reading import read_file
program = lowtide.Program(read_file(sys.argv[1]))
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
program.save(sys.argv[2])
"""
    result = _python(code, source, path)
    assert path.read_bytes() == b"earlier" and sorted(tmp_path.iterdir()) == [path, source]
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "LowtideError: cannot write" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "xnpack"}, "did you mean 'xnnpack'"),
        ({"target": "portable", "precision": "int8"}, "choose float"),
        ({"target": "xnnpack", "device": "CPU"}, "no option device: it takes none"),
        ({"target": "openvino", "memory_mode": "Sram_Only"}, "its options are device"),
        ({"target": "openvino", "device": "TPU"}, "TPU is not"),
        ({"calibration": [(X,)]}, "no effect"),
        ({"precision": "int8"}, "calibration"),
        ({"precision": "int8", "calibration": [(X,)], "quantization": {"symmetric": True}}, "lowtide.Quantization"),
    ],
)
def test_an_option_that_is_not_honoured_is_an_error(options, message):
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.compile(_model(), (torch.from_numpy(X),), **options)


def test_a_missing_vendor_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert not TARGETS["openvino"].can_compile
    with pytest.raises(VendorError, match=r"lowtide\[openvino\]"):
        lowtide.compile(_model(), (torch.from_numpy(X),), "openvino")


def test_each_run_of_fallbacks_becomes_a_program_of_only_its_own_values():
    def alternating(x):
        for _ in range(8):
            x = x.tanh().index_put((x.argmax(0)[:1],), x[:1], accumulate=True).double().cumsum(1).float()
        return x

    x = torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
    program = lowtide.compile(Function(alternating), (x,), "openvino")
    np.testing.assert_allclose(program(x), alternating(x), rtol=1e-4)
    whole = pte.read_program(memoryview(program.to_bytes()))
    last = whole.calls[-1]
    part = excerpt(whole, [last], last.args[:1], whole.outputs)
    assert last.operator == "aten::_to_copy.out" and len(part.values) == 4 < len(whole.values) / 8


def test_cpu_calls_run_as_steps_like_those_of_any_delegate():
    program = pte.read_program(memoryview(lowtide.compile(nn.Tanh(), (torch.from_numpy(X),), "cpu").to_bytes()))
    (call,), (x,), (y,), between = program.calls, program.inputs, program.outputs, len(program.values)
    calls = [replace(call, args=(x, between)), replace(call, args=(between, y))]
    twice = replace(program, values=[*program.values, program.values[y]], calls=calls)
    np.testing.assert_allclose(lowtide.load(pte.write_program(twice))(X), np.tanh(np.tanh(X)), atol=1e-5)
    damaged = replace(twice, calls=[replace(call, args=(x, y, between))])
    with pytest.raises(FormatError, match="other outputs"):
        lowtide.load(pte.write_program(damaged))(X)
