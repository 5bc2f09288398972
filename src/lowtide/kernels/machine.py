"""LLVM's part: source to an object file, and an object file into this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from functools import cache

import llvmlite.binding as llvm

from lowtide.kernels.processor import Processor

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def module_text(functions: Mapping[str, str], declarations: Iterable[str]) -> str:
    """`functions` maps the text between `define` and the parameters to the text from there on."""
    definitions = [f"define {head}{body}" for head, body in functions.items()]
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    return "\n".join([*sorted(declarations), *definitions, attributes])


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _target_machine(processor: Processor, *, jit: bool) -> llvm.TargetMachine:
    _initialize()
    features = ",".join(f"+{feature}" for feature in sorted(processor.features))
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.cpu, features, opt=2, reloc="pic", codemodel="small", jit=jit)


def _parse(source: str, processor: Processor) -> llvm.ModuleRef:
    # A context of its own, since a context keeps every constant that it has seen.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = processor.triple
    return module


def compile_object(source: str, processor: Processor) -> bytes:
    with _lock, _target_machine(processor, jit=False) as machine, _parse(source, processor) as module:
        module.verify()
        return machine.emit_object(module)


def compile_assembly(source: str, processor: Processor) -> str:
    with _lock, _target_machine(processor, jit=False) as machine, _parse(source, processor) as module:
        return machine.emit_assembly(module)


class LoadedObject:
    """Executable for as long as this lives."""

    def __init__(self, code: bytes, processor: Processor) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(_parse("", processor), _target_machine(processor, jit=True))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)

    def keep_for_ever(self) -> None:
        """For code that other threads may still be in when the interpreter exits."""
        self._engine.detach()
