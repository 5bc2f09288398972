"""Compiling a program's kernels on several cores, while the later ones are still being written."""

from __future__ import annotations

from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING

from lowtide.kernels.abi import MEASURE, RUN_TASK
from lowtide.kernels.link import Compilation
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import across_modules, module_text

if TYPE_CHECKING:
    from lowtide.kernels.emit.text import KernelText
    from lowtide.kernels.generate import Generated

# Of a batch's text. The first is small, so that LLVM starts early. Later ones spread an object's fixed cost.
_FIRST_CHARACTERS, _MOST_CHARACTERS = 1 << 14, 1 << 16


class Batches:
    """Each batch of kernels becomes an object file, and the last has the program's entries."""

    def __init__(self, processor: Processor, pool: Executor) -> None:
        self._processor, self._pool = processor, pool
        self._seen: set[str] = set()
        self._declared: set[str] = set()
        self._waiting: list[KernelText] = []
        self._started: list[tuple[Compilation, Future[None]]] = []

    def add(self, kernel: KernelText) -> None:
        if kernel.name in self._seen:
            return
        if sum(len(it.body) for it in self._waiting) >= min(_FIRST_CHARACTERS << len(self._started), _MOST_CHARACTERS):
            self._start({}, set())
        self._seen.add(kernel.name)
        self._waiting.append(kernel)

    def finish(self, generated: Generated) -> list[bytes]:
        """The object files, with the kernels that were not added yet and the entries."""
        for kernel in generated.kernels:
            self.add(kernel)
        earlier = self._seen - {kernel.name for kernel in self._waiting}
        declarations = {f"declare hidden void @{name}(ptr, ptr)" for name in earlier}
        declarations.update(*(code.declarations for code in generated.entries.values()))
        self._start({head: code.body() for head, code in generated.entries.items()}, declarations)
        for compilation, running in reversed(self._started):
            if running.cancel():  # the pool has not begun it, so this thread helps
                compilation.run()
        for _, running in self._started:
            if not running.cancelled():
                running.result()
        return [compilation.finish() for compilation, _ in self._started]

    def _start(self, functions: dict[str, str], declarations: set[str]) -> None:
        kernels, self._waiting = self._waiting, []
        functions = {f"void @{kernel.name}": kernel.body for kernel in kernels} | functions
        declarations = declarations.union(*(kernel.declarations for kernel in kernels))
        shared = [across_modules(it, is_first=it not in self._declared) for it in declarations]
        self._declared |= declarations
        source = module_text(functions, shared, RUN_TASK, MEASURE, *(kernel.name for kernel in kernels))
        # It is parsed here: that takes many short calls, after each of which another thread would wait for this one.
        compilation = Compilation(source, self._processor)
        self._started.append((compilation, self._pool.submit(compilation.run)))
