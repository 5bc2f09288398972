"""The native code that runs a table of calls on a pool of persistent threads.

Each thread owns a share of every step's tasks and takes them from an atomic counter, so it meets the same data step
after step; then it helps with the others' shares. The caller never waits for a thread that has not turned up.
"""

from __future__ import annotations

from lowtide.kernels.abi import CALL, Job, PoolWord, Region
from lowtide.kernels.emit.atomics import atomic, atomic_load, atomic_store, wait_while
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, module_text
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

EXECUTE = "execute"
_SPINS_BEFORE_SLEEP = 20_000


class _Code(FunctionBuilder):
    def __init__(self, processor: Processor, *parameters: str) -> None:
        super().__init__(*parameters)
        self.processor = processor

    def field(self, record: SsaValue, word: Index) -> SsaValue:
        return self.address(record, word, 8)

    def pointer_in(self, record: SsaValue, word: Index) -> SsaValue:
        return self.read(self.field(record, word), "ptr")

    def run_task(self, job: SsaValue, task: Index, thread: Index) -> None:
        bases = self.field(job, Job.BASES)
        own = Offset(self.integer(thread) * self.word(job, Job.THREAD_BYTES).value)
        memory = self.address(self.pointer_in(bases, Region.THREAD), own)
        function = self.pointer_in(job, Job.RUN_TASK)
        self.statement(f"call void {function.name}({self.integer(task)}, {bases}, {memory})")

    def note_time(self, job: SsaValue, step: Index, thread: Index) -> None:
        with self.when(self.word(job, Job.TIMES).value.differs(0) & self.integer(thread).equals(0)):
            place = self.address(self.pointer_in(job, Job.TIMES), step, 16)
            self.call("timespec_get", place, self.constant(1, "i32"), result="i32")


def execute(processor: Processor, *, is_timed: bool) -> FunctionBuilder:
    """`void execute(job, int64 thread)` takes part in every step of a job, as one of its threads."""
    code = _Code(processor, "ptr", "i64")
    job, thread = code.parameters
    table, counters = code.pointer_in(job, Job.BASES + Region.STEPS), code.pointer_in(job, Job.COUNTERS)
    threads, row = code.word(job, Job.THREADS).value, code.word(job, Job.COUNTER_ROW).value
    for step in code.loop(0, code.word(table, 0)):
        if is_timed:
            code.note_time(job, step, Offset(thread))
        first = code.word(table, step + 1)
        count = (code.word(table, step + 2) - first).value
        finished = code.field(counters, Offset(threads * row) + step)
        # A lone task stays with the caller, whose cache has its neighbours' data.
        for turn in code.loop(0, Offset((count > 1).select(threads, thread.equals(0).convert("zext", "i64")))):
            owner = (thread + code.integer(turn)) % threads
            start, end = ((count * share + threads - 1) / threads for share in (owner, owner + 1))
            counter = code.field(counters, Offset(owner * row) + step)
            with code.when(code.integer(turn).equals(0) | (atomic_load(code, finished) < count)):
                done = [code.integer(0)]
                with code.repeat(done) as again:
                    task = start + atomic(code, "add", counter, 1)
                    with code.when(task < end, done):
                        code.run_task(job, first + Offset(task), Offset(thread))
                        done[0] += 1
                    again.append(task + 1 < end)
                with code.when(done[0] > 0):
                    atomic(code, "add", finished, Offset(done[0]))
        wait_while(code, code.processor.isa, lambda: atomic_load(code, finished) < count)  # noqa: B023
    return code


def _worker(processor: Processor) -> _Code:
    code = _Code(processor, "ptr")
    (pool,) = code.parameters
    generation, mutex = code.field(pool, PoolWord.GENERATION), code.field(pool, PoolWord.MUTEX)
    thread = atomic(code, "add", code.field(pool, PoolWord.NUMBERED), 1) + 1
    seen = [code.integer(0)]
    with code.repeat(seen) as for_ever:
        spins = [code.integer(0)]
        with code.repeat(spins) as again:
            processor.isa.pause(code)
            spins[0] += 1
            again.append(atomic_load(code, generation).equals(seen[0]) & (spins[0] < _SPINS_BEFORE_SLEEP))
        with code.when(spins[0].equals(_SPINS_BEFORE_SLEEP)):
            code.call("pthread_mutex_lock", mutex, result="i32")
            atomic(code, "add", code.field(pool, PoolWord.SLEEPERS), 1)
            with code.repeat([]) as again:
                idle = atomic_load(code, generation).equals(seen[0])
                with code.when(idle):
                    code.call("pthread_cond_wait", code.field(pool, PoolWord.CONDITION), mutex, result="i32")
                again.append(idle)
            atomic(code, "sub", code.field(pool, PoolWord.SLEEPERS), 1)
            code.call("pthread_mutex_unlock", mutex, result="i32")
        seen[0] = atomic_load(code, generation)
        atomic(code, "add", code.field(pool, PoolWord.ACTIVE), 1)
        job = atomic_load(code, code.field(pool, PoolWord.JOB), "ptr")
        with (
            code.when(job.convert("ptrtoint", "i64").differs(0)),
            code.when(thread < code.word(job, Job.THREADS).value),
        ):
            code.statement(f"call void @{EXECUTE}({job}, {thread})")
        atomic(code, "sub", code.field(pool, PoolWord.ACTIVE), 1)
        for_ever.append(code.constant(1, "i1"))
    return code


def _share(code: _Code, job: SsaValue, pool: SsaValue) -> None:
    """Run a job with the pool's help."""
    threads, null = code.word(job, Job.THREADS), SsaValue(code, "ptr", 0, "null")
    for started in code.loop(Offset(atomic_load(code, code.field(pool, PoolWord.STARTED))), threads - 1):
        code.call("pthread_create", code.stack(64), null, code.symbol("worker"), pool, result="i32")
        code.store(code.field(pool, PoolWord.STARTED), code.integer(started + 1))
    size = (threads + 1).value * code.word(job, Job.COUNTER_ROW).value * 8
    code.call("memset", code.pointer_in(job, Job.COUNTERS), code.constant(0, "i32"), size, result="ptr")
    atomic_store(code, code.field(pool, PoolWord.JOB), job)
    atomic(code, "add", code.field(pool, PoolWord.GENERATION), 1)
    with code.when(atomic_load(code, code.field(pool, PoolWord.SLEEPERS)) > 0):
        code.call("pthread_mutex_lock", code.field(pool, PoolWord.MUTEX), result="i32")
        code.call("pthread_cond_broadcast", code.field(pool, PoolWord.CONDITION), result="i32")
        code.call("pthread_mutex_unlock", code.field(pool, PoolWord.MUTEX), result="i32")
    code.statement(f"call void @{EXECUTE}({job}, i64 0)")
    atomic_store(code, code.field(pool, PoolWord.JOB), null)
    wait_while(code, code.processor.isa, lambda: atomic_load(code, code.field(pool, PoolWord.ACTIVE)) > 0)
    atomic_store(code, code.field(pool, PoolWord.BUSY), code.integer(0))


def _call(processor: Processor) -> tuple[_Code, SsaValue]:
    """`int64 call(job, arrays)`: `arrays` is a Python tuple of the inputs and outputs. It gives the status."""
    code = _Code(processor, "ptr", "ptr")
    job, arrays = code.parameters
    items, data = code.address(arrays, code.word(job, Job.TUPLE_ITEMS)), code.word(job, Job.ARRAY_DATA)
    for index in code.loop(0, code.word(job, Job.ARGUMENTS)):
        pointer = code.read(code.address(code.pointer_in(items, index), data), "ptr")
        code.store(code.field(job, index + (Job.BASES + Region.ARGUMENTS)), pointer)
    code.store(code.field(job, Job.STATUS), code.integer(0))
    pool, table = code.pointer_in(job, Job.POOL), code.pointer_in(job, Job.BASES + Region.STEPS)
    alone = [code.word(job, Job.THREADS).value.equals(1)]
    with code.when(~alone[0], alone):
        # While another call has the pool, this one does its work itself.
        alone[0] = atomic(code, "xchg", code.field(pool, PoolWord.BUSY), 1).equals(1)
        with code.when(~alone[0]):
            _share(code, job, pool)
    with code.when(alone[0]):
        for step in code.loop(0, code.word(table, 0)):
            code.note_time(job, step, 0)
            for task in code.loop(code.word(table, step + 1), code.word(table, step + 2)):
                code.run_task(job, task, 0)
    code.note_time(job, code.word(table, 0), 0)
    return code, code.load(code.field(job, Job.STATUS), "i64")


def workers_source(processor: Processor) -> str:
    steps, worker, (call, status) = execute(processor, is_timed=True), _worker(processor), _call(processor)
    functions = {
        f"void @{EXECUTE}": steps.body(),
        "void @worker": worker.body(),
        f"i64 @{CALL}": call.body(status),
    }
    return module_text(functions, steps.declarations | worker.declarations | call.declarations, CALL)
