"""The functions that C calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lowtide.c_export.interface import Interface, Method
from lowtide.c_export.workspace import ARRIVED, CALLS, Layout, state_offsets
from lowtide.ir.dims import static
from lowtide.kernels.abi import MEASURE, RUN_TASK, Fault, Job, Measure, Region, counter_row_bytes
from lowtide.kernels.emit.atomics import atomic, atomic_load, atomic_store, wait_while
from lowtide.kernels.emit.workers import EXECUTE, execute
from lowtide.kernels.generate import Generated
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


def fill(code: FunctionBuilder, place: SsaValue, size: int, source: SsaValue | None = None) -> None:
    """With zeros, unless there is a `source`."""
    name, value = ("memcpy.p0.p0", source) if source is not None else ("memset.p0", code.constant(0, "i8"))
    code.call(f"llvm.{name}.i64", place, value, code.integer(size), code.constant(0, "i1"))


class Entry(NamedTuple):
    """The types of a function that C calls, and which of its parameters is the workspace."""

    result: str
    parameters: list[str]
    workspace: int | None


class Entries:
    """Of one method. `weights` is the symbol of its packed weights."""

    def __init__(
        self, interface: Interface, prefix: str, generated: Generated, processor: Processor, weights: str
    ) -> None:
        self.interface, self.generated, self.processor, self.weights = interface, generated, processor, weights
        self.method: Method = interface.methods[prefix]
        self.layout, self.is_dynamic = Layout.of(interface, self.method, generated), generated.measured_words > 0
        self.functions: dict[str, str] = {}
        self.declarations: set[str] = set()
        self.public: dict[str, Entry] = {}
        workspace = 2 + self.is_dynamic
        self._publish(f"{prefix}_run", workspace, self._run(self._entry()))
        if interface.threads > 1:
            self._publish(f"{prefix}_run_thread", workspace, self._run_thread(self._entry("i32")))
            self._define(f"void @{EXECUTE}", execute(processor, is_timed=False))
        if self.is_dynamic:
            self._publish(f"{prefix}_measure", None, *self._measure())
        if interface.fingerprint is not None:
            # The runtime keeps the state, and its pool does not promise to run tasks at the same time.
            code = self._entry("ptr")
            self._publish(f"{prefix}_prepare", workspace, self._prepare(code, state=code.parameters[-1]))
            code = FunctionBuilder("ptr", "i32")
            self._publish(f"{prefix}_take_part", 0, self._take_part(code, *code.parameters))

    def _publish(self, name: str, workspace: int | None, code: FunctionBuilder, result: SsaValue | None = None) -> None:
        self.public[name] = Entry(
            "void" if result is None else result.type, [it.type for it in code.parameters], workspace
        )
        self._define(f"{self.public[name].result} @{name}", code, result)

    def _define(self, head: str, code: FunctionBuilder, result: SsaValue | None = None) -> None:
        self.functions[head] = code.body(result)
        self.declarations |= code.declarations

    def _entry(self, *last: str) -> FunctionBuilder:
        """It takes the inputs, a dynamic method's shapes of them, the outputs and the workspace."""
        return FunctionBuilder(*["ptr"] * (3 + self.is_dynamic), *last)

    def _measure_into(self, code: FunctionBuilder, shapes: SsaValue, words: SsaValue) -> Callable[[int], SsaValue]:
        """Gives a way to read the words."""
        lengths, given = [], len(self.method.inputs)
        for index, node in enumerate(self.method.graph.inputs):
            if index < given and node.rank:
                shape = code.read(code.pointer_at(shapes, index), "ptr")
                lengths += [code.word(shape, axis).value for axis in range(node.rank)]
            else:
                lengths += [code.integer(static(dim)) for dim in node.shape]
        flat = code.stack(8 * len(lengths))
        for index, length in enumerate(lengths):
            code.store(code.address(flat, index, 8), length)
        code.statement(f"call void @{MEASURE}({code.symbol('tables')}, {flat}, {words})")
        return lambda word: code.load(code.address(words, word, 8), "i64")

    def _measure(self) -> tuple[FunctionBuilder, SsaValue]:
        code = FunctionBuilder("ptr", "ptr")
        input_shapes, output_shapes = code.parameters
        measured = self._measure_into(code, input_shapes, code.stack(8 * self.generated.measured_words))
        is_usable, word = measured(Measure.SHORTFALL).equals(0), Measure.outputs(len(self.generated.steps))
        with code.when(is_usable):
            for index, (_, node) in enumerate(self.method.outputs):
                for axis in range(node.rank):
                    shape = code.read(code.pointer_at(output_shapes, index), "ptr")
                    code.store(code.address(shape, axis, 8), measured(word))
                    word += 1
        working = measured(Measure.THREAD_BYTES) * self.interface.threads + measured(Measure.ARENA_BYTES)
        return code, is_usable.select(working + self.layout.working, -1)

    def _prepare(self, code: FunctionBuilder, state: SsaValue | None = None) -> FunctionBuilder:
        """Set up the job. One whose sizes are unusable has no steps. `state` stands in for the workspace's start."""
        inputs, *shapes, outputs, workspace = code.parameters[: 3 + self.is_dynamic]
        layout, generated, threads = self.layout, self.generated, self.interface.threads
        status, steps = code.constant(0, "i32"), code.address(code.symbol("tables"), generated.table_start)
        thread_bytes: Index = generated.thread_bytes
        if shapes:
            words = code.address(workspace, layout.measured)
            measured = self._measure_into(code, shapes[0], words)
            is_usable, steps = measured(Measure.SHORTFALL).equals(0), code.address(words, Measure.STEPS, 8)
            status, thread_bytes = (
                is_usable.select(status, Fault.UNUSABLE_SIZES),
                Offset(measured(Measure.THREAD_BYTES)),
            )
            code.store(steps, is_usable.select(measured(Measure.STEPS), 0))
        code.store(workspace, status)

        def listed(array: SsaValue, count: int) -> list[SsaValue]:
            return [code.read(code.pointer_at(array, at), "ptr") for at in range(count)]

        offsets, _ = state_offsets(self.interface)
        held = [code.address(workspace if state is None else state, offsets[name]) for name in self.method.state]
        arguments = [*listed(inputs, len(self.method.inputs)), *held, *listed(outputs, len(self.method.outputs))]
        bases = {
            Region.THREAD: code.address(workspace, layout.working),
            Region.ARENA: code.address(workspace, thread_bytes * threads + layout.working),
            Region.WEIGHTS: code.symbol(self.weights),
            Region.TABLES: code.symbol("tables"),
            Region.STATUS: workspace,
            Region.STEPS: steps,
            **dict(enumerate(arguments, Region.ARGUMENTS)),
        }
        job = {Job.BASES + region: pointer for region, pointer in bases.items()}
        if threads > 1:
            fill(code, code.address(workspace, layout.counters), layout.measured - layout.counters)
            job |= {
                Job.RUN_TASK: code.symbol(RUN_TASK),
                Job.THREADS: code.integer(threads),
                Job.THREAD_BYTES: code.integer(thread_bytes),
                Job.COUNTERS: code.address(workspace, layout.counters),
                Job.COUNTER_ROW: code.integer(counter_row_bytes(len(generated.steps)) // 8),
            }
        for word, value in job.items():
            code.store(code.address(workspace, layout.job + 8 * word), value)
        return code

    def _take_part(self, code: FunctionBuilder, workspace: SsaValue, index: SsaValue) -> FunctionBuilder:
        """Thread 0 must come. It does the shares of any others that do not."""
        if self.interface.threads > 1:
            job = code.address(workspace, self.layout.job)
            code.statement(f"call void @{EXECUTE}({job}, {index.convert('sext', 'i64')})")
            return code
        bases, own = (code.address(workspace, it) for it in (self.layout.job + 8 * Job.BASES, self.layout.working))
        steps = code.load(code.address(bases, Region.STEPS, 8), "ptr")
        for task in code.loop(code.word(steps, 1), code.word(steps, code.word(steps, 0) + 1)):
            code.statement(f"call void @{RUN_TASK}({code.integer(task)}, {bases}, {own})")
        return code

    def _run(self, code: FunctionBuilder) -> FunctionBuilder:
        return self._take_part(self._prepare(code), code.parameters[-1], code.constant(0, "i32"))

    def _run_thread(self, code: FunctionBuilder) -> FunctionBuilder:
        """The last thread to arrive sets up the job: by then, none can still be in the call before."""
        workspace, index = code.parameters[-2:]
        arrived, calls = (code.address(workspace, word) for word in (ARRIVED, CALLS))
        earlier = atomic_load(code, calls)
        with code.when(atomic(code, "add", arrived, 1).equals(self.interface.threads - 1)):
            self._prepare(code)
            atomic_store(code, arrived, code.integer(0))
            atomic(code, "add", calls, 1)
        wait_while(code, self.processor.isa, lambda: atomic_load(code, calls).equals(earlier))
        return self._take_part(code, workspace, index)
