"""Reading a `.pt2` file without running code from it.

`torch.export.load` has no safe mode. It unpickles weights, constants and example inputs, loads compiled libraries,
passes sizes to `eval`, imports the modules that a call signature names, and pastes names into Python source. So the
archive is read here, and PyTorch's deserializer gets only what has been shown to be inert.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lowtide.errors import FormatError, LowtideError, UnsupportedError
from lowtide.frontend.nesting import dictionary_keys
from lowtide.frontend.origins import traced_line
from lowtide.frontend.quiet import first_line, quietly
from lowtide.ir import Origin

_MODEL = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_HOW_TO_SAVE = 'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")'

_PLAIN = re.compile(r"[\w.+\-/@ ]*")  # nothing that could end a quotation, or make a call
_WORD = re.compile(r"[\w.+\-]*")
_KEPT_METADATA = ("stack_trace", "nn_module_stack")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed)\.(?!from_file|save|warn|_print)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond|while_loop|map_impl|scan)"
    r"|_operator\.(eq|ne|l[et]|g[et]|neg|pos|mul|add|sub|floordiv|truediv|mod|pow|and_|or_|[lr]shift|getitem)"
    r"|math\.(trunc|floor|ceil)|torch\._?sym_[a-z]+"
)
_ARITHMETIC_NAME = re.compile(
    r"[a-z]{1,3}\d+|Symbol|Integer|Rational|Float|Add|Mul|Pow|Max|Min|Abs|And|Or|Not|Eq|Ne|true|false|oo|floor|ceiling"
    r"|(Une|E)quality|(Strict)?(Less|Greater)Than|(Floor|Clean|Ceil|IntTrue|FloatTrue)Div|(Python)?Mod|[LR]Shift|Where"
    r"|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow|Identity|OpaqueUnaryFn_\w+"
    r"|Piecewise|ExprCondPair|L|size|stride|storage_offset|math|trunc|ceil|torch|_?sym_[a-z]+|max|min|abs|round"
)
_ARITHMETIC_SYNTAX = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript, ast.keyword,
    ast.Load, ast.operator, ast.unaryop, ast.boolop, ast.cmpop,
)  # fmt: skip


class _Unsafe(Exception):
    """Something in the archive that PyTorch would execute."""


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
        except _Unsafe as unsafe:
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
        description = _inert(json.loads(reader.read_bytes(_MODEL)))
        if strangers := [f"  {origin}" for origin in dict.fromkeys(_strangers(description))]:
            raise UnsupportedError("\n".join([f"{path} has unsupported operators:", *strangers]))
        return serialize.ExportedProgramDeserializer().deserialize(
            serialize._dict_to_dataclass(schema.ExportedProgram, description),
            _package._load_state_dict(reader, "model"),
            _package._load_constants(reader, "model"),
            _examples(reader.read_bytes(_EXAMPLES)),
        )


def _check_tensors(reader: Any) -> None:
    """Weights and constants must be raw tensors."""
    for kind, prefix in (("weights", "weight_"), ("constants", "tensor_")):
        if f"data/{kind}/model.pt" in reader.get_file_names():
            raise _Unsafe(f"pickled {kind}. Export it again with PyTorch {torch.__version__}")
        for name, entry in _inert(json.loads(reader.read_string(f"data/{kind}/model_{kind}_config.json")))[
            "config"
        ].items():
            if entry["use_pickle"] or not entry["path_name"].startswith(prefix):
                raise _Unsafe(f"{name!r} as a pickle. Use a plain tensor for it")


def _examples(saved: bytes) -> Any:
    try:
        examples = torch.load(io.BytesIO(saved), weights_only=True) if saved else ()
    except Exception as error:
        raise _Unsafe("example inputs that are not plain tensors. Save it with example_inputs set to None") from error
    return examples if isinstance(examples, tuple) else ()


def _strangers(value: Any) -> Iterator[Origin]:
    """The calls of anything but PyTorch's own tensor operators."""
    if isinstance(value, dict):
        for name in (value[key] for key in ("target", "as_operator") if isinstance(value.get(key), str)):
            if not _OPERATOR.fullmatch(name):
                metadata = value.get("metadata", {})
                module = metadata.get("nn_module_stack", "").rpartition(";")[2].partition(",")[2].partition(",")[0]
                yield Origin(name.removeprefix("torch.ops."), module, traced_line(metadata.get("stack_trace", "")))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _strangers(item)


def _inert(value: Any, key: str = "", in_node: bool = False) -> Any:
    """A copy of the description in which no string can act as code."""
    if isinstance(value, list):
        return [_inert(item, key, in_node or key == "nodes") for item in value]
    if isinstance(value, dict):
        if key == "metadata" and all(isinstance(item, str) for item in value.values()):
            return {name: item for name, item in value.items() if name in _KEPT_METADATA}
        return {_plain(name): _inert(item, name, in_node) for name, item in value.items()}
    if not isinstance(value, str) or key == "torch_version" or (in_node and key in ("as_string", "as_strings")):
        return value
    if key in ("expr_str", "guards_code"):
        return _arithmetic(value)
    if key in ("in_spec", "out_spec"):
        protocol, tree = json.loads(value)
        return json.dumps([protocol, _builtin_containers(tree, is_input=key == "in_spec")])
    return _plain(value)


def _plain(text: str) -> str:
    if not _PLAIN.fullmatch(text):
        raise _Unsafe(f"the name {text[:60]!r}. Use letters, digits and underscores in names")
    return text


def _arithmetic(text: str) -> str:
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.Attribute(attr=name):
                allowed = bool(_ARITHMETIC_NAME.fullmatch(name))
            case ast.Constant(value):
                allowed = bool(_WORD.fullmatch(str(value)))
            case _:
                allowed = isinstance(node, _ARITHMETIC_SYNTAX)
        if not allowed:
            raise _Unsafe(f"a size that is not plain arithmetic: {text[:60]!r}")
    return ast.unparse(tree)


def _builtin_containers(tree: dict[str, Any], is_input: bool) -> dict[str, Any]:
    """The nesting with tuples, lists and dictionaries in place of classes, whose modules then need no import."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = [_builtin_containers(child, is_input) for child in tree["children_spec"]]
    context = tree["context"]
    if tree["type"] != "collections.namedtuple" and isinstance(context, str):
        context = json.loads(context)
    keys = dictionary_keys(
        context["dict_context"] if tree["type"] == "collections.defaultdict" else context, len(children)
    )
    if keys is None:
        kind = "list" if tree["type"] == "builtins.list" else "tuple"
        return {"type": f"builtins.{kind}", "context": "null", "children_spec": children}
    return {
        "type": "builtins.dict",
        "context": json.dumps(_inert(keys) if is_input else keys),
        "children_spec": children,
    }
