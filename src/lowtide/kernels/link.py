"""The last phase, which is LLVM's: text to an object file, and an object file into this process."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterable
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
    isa = processor.isa
    return ",".join(f"+{name}" for name in [*sorted(processor.features), *isa.abi_features, *isa.hints(processor.cpu)])


def attributes_of(processor: Processor, group: int = 0) -> str:
    """Functions are in group 0, unless they are for another processor than their module."""
    # Apple's ABI, and Android's profilers, walk the stack by frame pointers.
    frames = ' "frame-pointer"="non-leaf"' * any(system in processor.triple for system in ("apple", "android"))
    target = f'"tune-cpu"="{processor.cpu}" "target-features"="{_features(processor)}"'
    return f"attributes #{group} = {{ {_ATTRIBUTES}{frames} {target} }}"


def _target_machine(processor: Processor) -> llvm.TargetMachine:
    _initialize()
    isa, target = processor.isa, llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        isa.baseline, _features(processor), opt=isa.optimization_level, reloc="pic", codemodel="small"
    )


def _parse(source: str, processor: Processor, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    layout = f'target datalayout = "{machine.target_data}"'
    # A context of its own, since a context keeps every constant that it has seen.
    module = llvm.parse_assembly(f"{layout}\n{source}\n{attributes_of(processor)}", llvm.create_context())
    module.triple = processor.triple
    return module


class Compilation:
    """Text on its way to an object file. Any number can `run` at once, each with a context and a machine of its own.

    Use it within `delaying_fork`.
    """

    def __init__(self, source: str, processor: Processor) -> None:
        with _lock:
            self._machine = _target_machine(processor)
            self._module = _parse(source, processor, self._machine)
            self._module.verify()
        self._problem, self._buffer = llvm.ffi.OutputString(), None

    def run(self) -> None:
        """Nearly all of the work, as one call that needs none of Python's locks."""
        # `emit_object` would hold a lock that llvmlite takes for every call, whatever its context.
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._machine, self._module, True, self._problem)

    def finish(self) -> bytes:
        library = llvm.ffi.lib
        with self._machine, self._module, self._problem:
            if not self._buffer:
                raise RuntimeError(str(self._problem))
            start, size = library.LLVMPY_GetBufferStart(self._buffer), library.LLVMPY_GetBufferSize(self._buffer)
            code = ctypes.string_at(start, size)
            library.LLVMPY_DisposeMemoryBuffer(self._buffer)
        return code


@delaying_fork()
def compile_object(source: str, processor: Processor) -> bytes:
    compilation = Compilation(source, processor)
    compilation.run()
    return compilation.finish()


@delaying_fork()
def compile_assembly(source: str, processor: Processor) -> str:
    with _lock, _target_machine(processor) as machine, _parse(source, processor, machine) as module:
        return machine.emit_assembly(module)


@delaying_fork()
def _unload(library: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    library.close()
    linker.close()


class LoadedFunction:
    """A function of some object files, at `address` for as long as this lives. So are its `others`, by name."""

    @delaying_fork()
    def __init__(self, objects: Iterable[bytes], name: str, *others: str) -> None:
        with _lock:
            _initialize()
            # JITLink keeps code within reach of its constants; the older linker may put them gigabytes apart.
            linker = llvm.create_lljit_compiler(use_jit_link=True)
            builder = llvm.JITLibraryBuilder().add_current_process()
            for code in objects:
                builder.add_object_img(code)
            for symbol in (name, *others):
                builder.export_symbol(symbol)
            library = builder.link(linker, name)
        self.address: int = library[name]
        self.others: dict[str, int] = {symbol: library[symbol] for symbol in others}
        weakref.finalize(self, _unload, library, linker).atexit = False
