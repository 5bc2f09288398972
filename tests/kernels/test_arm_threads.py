"""The thread pool itself, generated for AArch64 and run under emulation."""

import subprocess

import numpy as np
from support.c_programs import require
from support.graphs import Builder
from support.oracle import assert_results_match

from lowtide.c_export.processors import named_processor
from lowtide.ir.evaluate import evaluate
from lowtide.kernels.abi import CALL, RUN_TASK, Job, PoolWord
from lowtide.kernels.emit.workers import workers_source
from lowtide.kernels.link import compile_object
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.workspace import Room, Workspace

THREADS, CALLS = 4, 6

# It does what the runtime does in Python. An array is its data pointer, and a tuple its items.
MAIN = r"""
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int64_t {call}(void *job, void *arrays);
void {run_task}(void);
static _Alignas(128) int64_t pool[{pool_words}];
{arrays}

int main(void) {{
    _Static_assert(sizeof(pthread_mutex_t) <= 8 * ({condition} - {mutex}), "the mutex has room");
    _Static_assert(sizeof(pthread_cond_t) <= 8 * ({pool_words} - {condition}), "the condition has room");
    pthread_mutex_init((pthread_mutex_t *)(pool + {mutex}), NULL);
    pthread_cond_init((pthread_cond_t *)(pool + {condition}), NULL);
    int64_t *job = (int64_t *)workspace;
    void *data[] = {{input, output}}, *tuple[] = {{data, data + 1}};
    if (!fread(weights, sizeof weights, 1, stdin) || !fread(table, sizeof table, 1, stdin)) return 2;
    {words}
    for (int call = 0; call < {calls}; call++) {{
        if (!fread(input, sizeof input, 1, stdin) || {call}(job, tuple)) return 3;
        fwrite(output, sizeof output, 1, stdout);
        while (call % 3 == 0 && __atomic_load_n(pool + {sleepers}, __ATOMIC_SEQ_CST) < {threads} - 1) usleep(1000);
    }}
    return pool[{numbered}] != {threads} - 1;
}}
"""


def main_source(image, arrays):
    header = image.header
    workspace = Workspace(image, 0, 0, Room(header.arena_bytes, header.thread_bytes))
    arrays = {"workspace": workspace.memory, "weights": image.weights, "table": image.table, **arrays}

    def in_c(word):
        places = ((name, word - array.ctypes.data, array.nbytes) for name, array in arrays.items())
        return next((f"{name} + {offset}" for name, offset, size in places if 0 <= offset < size), word)

    words = dict(enumerate(map(in_c, workspace.words.tolist())))
    words |= {Job.RUN_TASK: RUN_TASK, Job.POOL: "pool", Job.TUPLE_ITEMS: 0, Job.ARRAY_DATA: 0}
    return MAIN.format(
        arrays="\n".join(f"static _Alignas(4096) char {name}[{array.nbytes}];" for name, array in arrays.items()),
        words=" ".join(f"job[{index}] = (int64_t)({word});" for index, word in words.items()),
        call=CALL,
        run_task=RUN_TASK,
        threads=THREADS,
        calls=CALLS,
        pool_words=int(PoolWord.WORDS),
        **{word.name.lower(): int(word) for word in PoolWord if word != PoolWord.WORDS},
    )


def test_workers_share_calls_sleep_and_wake(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    builder, processor = Builder(0), named_processor("aarch64-linux-gnu", "cortex-a76")
    x = builder.same_conv(builder.input(1, 8, 24, 24), 16, 3)
    graph, (example,) = builder.finish(builder.squeeze_excite(builder.inverted_residual(x)))
    inputs = [builder.normal(*example.shape) for _ in range(CALLS)]
    expected = [evaluate(graph, [array])[0] for array in inputs]
    image = Image.build(graph, processor, THREADS)
    assert image.header.threads == THREADS and len(image.header.steps) > 1

    (tmp_path / "main.c").write_text(main_source(image, {"input": example, "output": expected[0]}))
    objects = [*image.objects, compile_object(workers_source(processor), processor)]
    names = [f"{number}.o" for number in range(len(objects))]
    for name, code in zip(names, objects, strict=True):
        (tmp_path / name).write_bytes(code)
    link = ["aarch64-linux-gnu-gcc", "-static", "-pthread", "main.c", *names, "-lm", "-o", "main"]
    subprocess.run(link, cwd=tmp_path, check=True)
    sent = b"".join(array.tobytes() for array in (image.weights, image.table, *inputs))
    received = subprocess.check_output(["qemu-aarch64", "./main"], cwd=tmp_path, input=sent, timeout=300)
    assert_results_match(list(np.frombuffer(received, np.float32).reshape(CALLS, *expected[0].shape)), expected)
