"""Running graphs on generated code, with every region against a guard page."""

import ctypes
import mmap

import numpy as np
import pytest
from support.oracle import assert_results_match

from lowtide.ir.evaluate import evaluate
from lowtide.ir.memory import ceil_div
from lowtide.kernels.abi import Job, Region
from lowtide.kernels.machine.x86 import X86
from lowtide.kernels.processor import avx2_processor, host_processor
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

IS_X86 = isinstance(host_processor().isa, X86)
PROCESSORS = {"host": host_processor()}
if IS_X86 and avx2_processor().features != host_processor().features:
    PROCESSORS["avx2"] = avx2_processor()
each_processor = pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)

_libc = ctypes.CDLL(None)


def guarded(size, *, at_end, shift=0):
    """Bytes that end at an unreadable page, or else start `shift` bytes after one. They begin as NaNs."""
    pages = ceil_div(size + shift, mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, pages - 1):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    start = len(memory) - mmap.PAGESIZE - size if at_end else mmap.PAGESIZE + shift
    return memory[start : start + size]


def _run_guarded(executable, inputs, at_end, shift):
    image, workspace = executable.image, executable.workspace()
    header, room, constant = image.header, executable.room, len(inputs) - image.header.state_pairs

    def tensor(shape, dtype):
        return guarded(int(np.prod(shape)) * dtype.itemsize, at_end=at_end, shift=shift).view(dtype).reshape(shape)

    arguments = [tensor(*spec) for spec in (*executable.inputs, *executable.outputs)]
    for argument, values in zip(arguments, inputs, strict=False):
        argument[...] = values
    regions = {
        Region.ARENA: guarded(room.arena, at_end=at_end),
        Region.THREAD: guarded(room.thread * header.threads, at_end=at_end),
        Region.WEIGHTS: guarded(image.weights.size, at_end=at_end),
        Region.TABLES: guarded(image.table.size, at_end=at_end),
    }
    regions[Region.WEIGHTS][:], regions[Region.TABLES][:] = image.weights, image.table
    workspace.words[Job.THREAD_BYTES] = room.thread
    for region, memory in regions.items():
        workspace.words[Job.BASES + region] = memory.ctypes.data
    assert executable.call(workspace.address, tuple(arguments)) == 0
    for argument, values in zip(arguments, inputs[:constant], strict=False):
        assert argument.tobytes() == np.asarray(values).tobytes(), "an input was written to"
    return arguments[len(inputs) :] + arguments[constant : len(inputs)]


def run_kernels(graph, inputs, processor=None, threads=2):
    processor = processor or host_processor()
    return run_image(Image.build(graph, processor, threads), inputs)


def run_image(image, inputs):
    """The outputs, which must not depend on where in memory anything lies."""
    return run_executable(Executable(image), inputs)


def run_executable(executable, inputs):
    executable = executable.at(tuple(np.shape(x) for x in inputs)) if executable.is_dynamic else executable
    first, *others = (_run_guarded(executable, inputs, *place) for place in ((True, 0), (False, 0), (False, 1)))
    for other in others:
        assert [array.tobytes() for array in other] == [array.tobytes() for array in first]
    return first


def assert_kernels_match_oracle(graph, inputs, processor=None, threads=2, tolerance=None):
    assert_matches_oracle(run_kernels(graph, inputs, processor, threads), graph, inputs, tolerance)


def assert_matches_oracle(actual, graph, inputs, tolerance=None):
    for node, ours, theirs in zip(graph.outputs, actual, evaluate(graph, inputs), strict=True):
        if node.quant:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert np.abs(ours.astype(int) - theirs).max(initial=0) <= 1
        else:
            assert_results_match([ours], [theirs], tolerance)
