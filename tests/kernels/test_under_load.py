"""Many threads, forks, interrupts and long lives."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.graphs import Builder
from support.oracle import assert_results_match

from lowtide.ir import Graph, Sliding, TensorType, build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.serialize import encode_graph
from lowtide.ir.types import UINT8
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image


def network(seed=0):
    builder = Builder(seed)
    x = builder.same_conv(builder.input(1, 8, 40, 40), 32, 3)
    return builder.finish(builder.squeeze_excite(builder.inverted_residual(builder.residual(x))))


def on_threads(graph, threads):
    executable = Executable(Image.build(graph, host_processor(), threads))
    assert executable.image.header.threads == threads
    return executable


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def script(tmp_path, body):
    """A command that runs `body` with `model` and `x`, in a process without torch."""
    graph, (x,) = network()
    (tmp_path / "graph").write_bytes(encode_graph(graph))
    np.save(tmp_path / "x.npy", x)
    start = "import os, sys, time, numpy; from lowtide.runtime.cpu import CpuModel; os.chdir(sys.argv[1])\n"
    load = "model, x = CpuModel(open('graph', 'rb').read()), numpy.load('x.npy'); (y,) = model.run(x)\n"
    return [sys.executable, "-c", start + load + body, tmp_path]


def test_several_programs_from_many_threads():
    cases = [network(seed) for seed in range(3)]
    programs = [on_threads(graph, threads) for (graph, _), threads in zip(cases, (2, 3, 8), strict=True)]
    inputs = [[arrays[0] * scale for scale in (1, -2, 3)] for _, arrays in cases]
    expected = [[program.run(x)[0] for x in own] for program, own in zip(programs, inputs, strict=True)]
    assert_results_match(expected[2][:1], evaluate(*cases[2]))

    def call(turn):
        return np.array_equal(
            programs[turn % 3].run(inputs[turn % 3][turn // 3 % 3])[0], expected[turn % 3][turn // 3 % 3]
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(900)))


def test_a_forked_child_runs_while_its_parent_is_busy(tmp_path):
    body = """
import threading
threading.Thread(target=lambda: [model.run(x) for _ in range(10**6)], daemon=True).start()
for _ in range(20):
    if not (child := os.fork()):
        os._exit(int(not all(numpy.array_equal(model.run(x)[0], y) for _ in range(10))))
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run(script(tmp_path, body), check=True, timeout=120)


def test_a_child_forked_while_other_threads_generate_code_generates_its_own(tmp_path):
    body = """
import signal, threading
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.types import FLOAT32

def doubles(size):
    x = build.placeholder("x", TensorType((size, 3), FLOAT32))
    model = CpuModel(Graph((x,), (build.reduce("sum", build.binary("add", x, x), [1]),)))
    return (model.run(numpy.ones((size, 3), "f"))[0] == 6).all()

def generate():
    while not finished.is_set():
        assert doubles(5)

finished = threading.Event()
sys.setswitchinterval(1e-5)
threads = [threading.Thread(target=generate) for _ in range(3)]
for thread in threads:
    thread.start()
statuses = []
while len(statuses) < 12 and not any(statuses):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(not doubles(7)))
    statuses.append(os.waitpid(child, 0)[1])
alive = all(thread.is_alive() for thread in threads)
finished.set()
sys.exit(any(statuses) or not alive)
"""
    subprocess.run(script(tmp_path, body), check=True, timeout=120)


def test_an_interrupt_stops_the_loop_and_leaves_the_program_whole(tmp_path):
    body = """
try:
    print("running", flush=True)
    while True:
        model.run(x)
except KeyboardInterrupt:
    print(numpy.array_equal(model.run(x)[0], y))
"""
    command = script(tmp_path, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + body)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "running\n"
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "True\n"
    assert process.returncode == 0


def test_running_out_of_memory_says_so_and_leaves_the_program_whole(tmp_path):
    body = """
import resource
from lowtide import LowtideError
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.types import FLOAT32

one = build.placeholder("x", TensorType((1,), FLOAT32))
vast = build.pad(one, {0: (0, 1 << 30)}, 0)
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for output in (vast, build.reduce("max", vast, [0])):
    try:
        CpuModel(Graph((one,), (output,))).run(numpy.ones(1, "f"))
    except MemoryError as error:
        assert isinstance(error, LowtideError)
        print(error)
assert numpy.array_equal(model.run(x)[0], y)
"""
    of_output, of_arena = subprocess.check_output(script(tmp_path, body), text=True, timeout=120).splitlines()
    assert of_output.startswith("out of memory") and "an output" in of_output
    assert of_arena.startswith("out of memory") and "working memory" in of_arena


def test_idle_workers_fall_asleep(tmp_path):
    body = """
for _ in range(600):
    time.sleep(0.05)
    tasks = os.listdir("/proc/self/task")
    states = [open(f"/proc/self/task/{task}/stat").read().rpartition(") ")[2][0] for task in tasks]
    if states.count("R") == 1:
        sys.exit(int(not numpy.array_equal(model.run(x)[0], y)))
sys.exit("a worker is still running")
"""
    subprocess.run(script(tmp_path, body), check=True, timeout=120)


def test_calls_and_loads_leak_nothing():
    builder = Builder(0)
    graph, (x,) = builder.finish(builder.same_conv(builder.input(1, 4, 6, 6), 8, 3))
    payload = encode_graph(graph)

    def work(loads, calls):
        for _ in range(loads):
            model = CpuModel(payload, key="leak test")
            model.run(x)
        for _ in range(calls):
            model.run(x)
        return resident_bytes()

    before = work(100, 1000)
    assert work(1000, 100_000) - before < 2 << 20


def test_a_tensor_of_more_than_two_gigabytes():
    x = build.placeholder("x", TensorType((2, 33_000, 33_000), UINT8))
    corner = build.slice_axis(build.slice_axis(x, 1, 32_990, 10), 2, 32_990, 10)
    model = CpuModel(Graph((x,), (build.reduce("max", x, [2]), build.binary("add", corner, 1))))
    values = np.zeros(x.shape, np.uint8)
    values[1, -1, -1], values[1, 32_700, 5] = 200, 7
    peaks, plus_one = model.run(values)
    assert {tuple(at): peaks[tuple(at)] for at in np.argwhere(peaks)} == {(1, 32_999, 0): 200, (1, 32_700, 0): 7}
    np.testing.assert_array_equal(plus_one, values[:, -10:, -10:] + 1)


@pytest.mark.parametrize("layer", ["conv", "pool", "concat"])
def test_a_chain_of_thousands_of_layers(layer):
    builder = Builder(0)
    x = builder.input(1, 4, 3, 3)
    for _ in range(1500):
        if layer == "conv":
            x = build.unary("tanh", builder.same_conv(x, 4, 1))
        elif layer == "pool":
            x = build.pool("max", build.unary("neg", x), {3: Sliding(2, pad=(1, 0))})
        else:
            x = build.concat([build.slice_axis(x, 1, 1, 3), build.slice_axis(x, 1, 0, 1)], 1)
    graph, inputs = builder.finish(x)
    assert_results_match(CpuModel(graph).run(*inputs), evaluate(graph, inputs), 1e-3)
