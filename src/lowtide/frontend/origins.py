"""Where in the user's model an exported node came from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PureWindowsPath

from torch import fx

from lowtide.ir import Origin

_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_IN_TORCH = re.compile(r"[/\\]torch[/\\](nn|ao|fx|export|utils|functional|_\w+)\b")


def origin_of(node: fx.Node, operator: str) -> Origin:
    stack = node.meta.get("nn_module_stack")
    module = next(reversed(stack.values()))[0] if stack else ""
    return Origin(operator, module, traced_line(node.meta.get("stack_trace") or ""), node.name)


@lru_cache(maxsize=4096)
def traced_line(stack_trace: str) -> str:
    return source_line(_FRAME.findall(stack_trace))


def source_line(frames: Iterable[tuple[str, object]]) -> str:
    """The innermost file and line outside PyTorch, if there is one. Folders are left out: they vary by machine."""
    frames = [frame for frame in frames if not frame[0].startswith("<eval_with_key>")]
    if not frames:
        return ""
    path, line = ([frame for frame in frames if not _IN_TORCH.search(frame[0])] or frames)[-1]
    return f"{PureWindowsPath(path).name}:{line}"
