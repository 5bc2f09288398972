"""Reading a `.pt2` file without running code from it.

`torch.export.load` has no safe mode. It unpickles weights, constants and example inputs, loads compiled libraries,
passes sizes to `eval`, imports the modules that a call signature names, and pastes names into Python source. So the
archive is read here, and PyTorch's deserializer gets only what has been shown to be inert.
"""

from __future__ import annotations

import importlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lowtide.errors import FormatError, LowtideError, UnsupportedError
from lowtide.frontend.inert import Unsafe, inert_copy, unknown_calls
from lowtide.frontend.quiet import first_line, quietly

_OPERATOR_PACKAGES = {"torchao": "torchao.quantization", "torchvision": "torchvision.ops"}
_MODEL = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_HOW_TO_SAVE = 'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")'


def load_archive(path: Path) -> ExportedProgram:
    try:
        file = path.open("rb")
    except OSError as error:
        raise LowtideError(f"cannot read {path}: {error.strerror}") from error
    with file, quietly():
        try:
            if mistaken := _other_format(file):
                raise FormatError(f"{path} {mistaken}, then save it with {_HOW_TO_SAVE}")
            # PyTorch's reader skips the checksums, so it would accept a damaged weight.
            if name := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"{name} fails its checksum")
            return _deserialize(path)
        except LowtideError:
            raise
        except Unsafe as unsafe:
            raise FormatError(f"{path} is refused, because loading it could run code: it holds {unsafe}") from None
        except Exception as error:
            raise FormatError(
                f"{path} is damaged, or was saved by a PyTorch other than {torch.__version__}: export it again "
                f"({first_line(error)})"
            ) from error


def _other_format(file: io.BufferedReader) -> str | None:
    """What the file is instead of an exported program, and where to start from."""
    head = file.read(16)
    if head.startswith(b"PK"):
        entries = zipfile.ZipFile(file).infolist()
        if min(entry.header_offset for entry in entries) > 0:  # this is the index of an archive within the file
            raise zipfile.BadZipFile("its end is missing")
        names = {entry.filename.partition("/")[2] or entry.filename for entry in entries}
        if _MODEL in names:
            return None
        if "constants.pkl" in names:
            return "is TorchScript. Start from the nn.Module that it was made from"
        if "data.pkl" in names:
            return "is a state_dict or a checkpoint from torch.save. Build the model and load the weights into it"
        if "serialized_exported_program.json" in names:
            return "is in the format of PyTorch 2.7 or older. Build the model"
        return "is an archive without an exported program. Build the model"
    if head[4:6] == b"ET":
        return "is a compiled .pte program, not a model. Build the model"
    if head[8:10] == b'{"':
        return "is a safetensors state_dict. Build the model and load the weights into it"
    if head.startswith(b"\x80"):
        return "is a pickle, such as a state_dict from torch.save. Build the model and load the weights into it"
    if head.startswith(b"\x08"):
        return "seems to be ONNX. Start from the PyTorch model that it was made from"
    return f"is {'not a .pt2 file' if head else 'empty'}. Build the model"


def _deserialize(path: Path) -> ExportedProgram:
    from torch._export.serde import schema, serialize
    from torch.ao.quantization.fx import _decomposed  # noqa: F401 (defines the operators of quantized models)
    from torch.export.pt2_archive import _package

    with _package.PT2ArchiveReader(str(path)) as reader:
        _check_tensors(reader)
        text = reader.read_bytes(_MODEL)
        for package, module in _OPERATOR_PACKAGES.items():
            if f"torch.ops.{package}.".encode() in text:
                _define_operators(path, package, module)
        description = inert_copy(json.loads(text))
        if unknown := [f"  {origin}" for origin in dict.fromkeys(unknown_calls(description))]:
            raise UnsupportedError("\n".join([f"{path} has unsupported operators:", *unknown]))
        return serialize.ExportedProgramDeserializer().deserialize(
            serialize._dict_to_dataclass(schema.ExportedProgram, description),
            _package._load_state_dict(reader, "model"),
            _package._load_constants(reader, "model"),
            _examples(reader.read_bytes(_EXAMPLES)),
        )


def _define_operators(path: Path, package: str, module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:
        raise LowtideError(
            f"{path} has operators of {package}, which reading it needs: pip install {package}"
        ) from None


def _check_tensors(reader: Any) -> None:
    """Weights and constants must be raw tensors."""
    for kind, prefix in (("weights", "weight_"), ("constants", "tensor_")):
        if f"data/{kind}/model.pt" in reader.get_file_names():
            raise Unsafe(f"pickled {kind}. Export it again with PyTorch {torch.__version__}")
        listing = inert_copy(json.loads(reader.read_string(f"data/{kind}/model_{kind}_config.json")))
        for name, entry in listing["config"].items():
            if entry["use_pickle"] or not entry["path_name"].startswith(prefix):
                remedy = "Use a plain tensor for it; run_decompositions() turns torchao's weights into such"
                raise Unsafe(f"{name!r} as a pickle. {remedy}")


def _examples(saved: bytes) -> Any:
    try:
        examples = torch.load(io.BytesIO(saved), weights_only=True) if saved else ()
    except Exception as error:
        raise Unsafe("example inputs that are not plain tensors. Save it with example_inputs set to None") from error
    return examples if isinstance(examples, tuple) else ()
