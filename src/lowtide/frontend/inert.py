"""Checking the description in a `.pt2` file, so that nothing in it can act as code."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from lowtide.frontend.nesting import dictionary_keys
from lowtide.frontend.origins import traced_line
from lowtide.ir import Origin

_PLAIN = re.compile(r"[\w.+\-/@ ]*")  # nothing that could end a quotation, or make a call
_WORD = re.compile(r"[\w.+\-]*")
_KEPT_METADATA = ("stack_trace", "nn_module_stack")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed)\.(?!from_file|save|warn|_print)\w+\.\w+"
    r"|torch\.ops\.torchao\.(choose_qparams|quantize|dequantize)_affine\.default"
    r"|torch\.ops\.torchvision\.(nms|roi_align)\.default"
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


class Unsafe(Exception):
    """Something in the archive that PyTorch would execute."""


def unknown_calls(value: Any) -> Iterator[Origin]:
    """The calls of anything but PyTorch's own tensor operators."""
    if isinstance(value, dict):
        for name in (value[key] for key in ("target", "as_operator") if isinstance(value.get(key), str)):
            if not _OPERATOR.fullmatch(name):
                metadata = value.get("metadata", {})
                module = metadata.get("nn_module_stack", "").rpartition(";")[2].partition(",")[2].partition(",")[0]
                yield Origin(name.removeprefix("torch.ops."), module, traced_line(metadata.get("stack_trace", "")))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from unknown_calls(item)


def inert_copy(value: Any, key: str = "", in_node: bool = False) -> Any:
    """A copy of the description in which no string can act as code."""
    if isinstance(value, list):
        return [inert_copy(item, key, in_node or key == "nodes") for item in value]
    if isinstance(value, dict):
        if key == "metadata" and all(isinstance(item, str) for item in value.values()):
            return {name: item for name, item in value.items() if name in _KEPT_METADATA}
        return {_plain(name): inert_copy(item, name, in_node) for name, item in value.items()}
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
        raise Unsafe(f"the name {text[:60]!r}. Use letters, digits and underscores in names")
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
            raise Unsafe(f"a size that is not plain arithmetic: {text[:60]!r}")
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
        "context": json.dumps(inert_copy(keys) if is_input else keys),
        "children_spec": children,
    }
