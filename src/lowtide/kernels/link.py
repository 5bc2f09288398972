"""The last phase, which is LLVM's: text to an object file, and an object file into this process."""

from __future__ import annotations

import threading
import weakref
from functools import cache

import llvmlite.binding as llvm

from lowtide.forking import delaying_fork
from lowtide.kernels.processor import Processor

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

_lock = threading.Lock()


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _features(processor: Processor) -> str:
    # A processor's own name would switch on all that its design can have, whatever the machine or its system allows.
    return ",".join(f"+{name}" for name in [*sorted(processor.features), *processor.isa.abi_features])


def attributes_of(processor: Processor, group: int = 0) -> str:
    """Functions are in group 0, unless they are for another processor than their module."""
    # Apple's ABI, and Android's profilers, walk the stack by frame pointers.
    frames = ' "frame-pointer"="non-leaf"' * any(system in processor.triple for system in ("apple", "android"))
    target = f'"tune-cpu"="{processor.cpu}" "target-features"="{_features(processor)}"'
    return f"attributes #{group} = {{ {_ATTRIBUTES}{frames} {target} }}"


def _target_machine(processor: Processor) -> llvm.TargetMachine:
    _initialize()
    features = _features(processor)
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.isa.baseline, features, opt=2, reloc="pic", codemodel="small")


def _parse(source: str, processor: Processor, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    layout = f'target datalayout = "{machine.target_data}"'
    # A context of its own, since a context keeps every constant that it has seen.
    module = llvm.parse_assembly(f"{layout}\n{source}\n{attributes_of(processor)}", llvm.create_context())
    module.triple = processor.triple
    return module


@delaying_fork()
def compile_object(source: str, processor: Processor) -> bytes:
    with _lock, _target_machine(processor) as machine, _parse(source, processor, machine) as module:
        module.verify()
        return machine.emit_object(module)


@delaying_fork()
def compile_assembly(source: str, processor: Processor) -> str:
    with _lock, _target_machine(processor) as machine, _parse(source, processor, machine) as module:
        return machine.emit_assembly(module)


@delaying_fork()
def _unload(library: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    library.close()
    linker.close()


class LoadedFunction:
    """A function of an object file, at `address` for as long as this lives. So are its `others`, by name."""

    @delaying_fork()
    def __init__(self, code: bytes, name: str, *others: str) -> None:
        with _lock:
            _initialize()
            # JITLink keeps code within reach of its constants; the older linker may put them gigabytes apart.
            linker = llvm.create_lljit_compiler(use_jit_link=True)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for symbol in (name, *others):
                builder.export_symbol(symbol)
            library = builder.link(linker, name)
        self.address: int = library[name]
        self.others: dict[str, int] = {symbol: library[symbol] for symbol in others}
        weakref.finalize(self, _unload, library, linker).atexit = False
