"""The Ethos-U simulator on commands that are written by hand, or damaged. Vela's own are in test_arm_simulator."""

import ctypes
import math
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from random import Random

import numpy as np
import pytest
from support import npu
from support.random_layers import random_layers

from lowtide.errors import LowtideError
from lowtide.formats import vela
from lowtide.runtime.arm import driver
from lowtide.runtime.arm.npu import Region, Simulator, StreamError, compression
from lowtide.runtime.arm.npu.memory import Span
from lowtide.runtime.arm.npu.rounding import scaled

U55_128, STOP, DMA_WAIT = 0x1807, 0xFFFF0000, 0x11
CONSTANTS = bytes(range(16))


def short(code, parameter=0):
    return [code | parameter << 16]


def long(code, value):
    return [0x4000 | code, value]


def payload(words, config=U55_128):
    return b"COP1" + struct.pack(f"<{4 + len(words)}I", 1, config, 0, 2 | len(words) << 16, *words)


def transfer(source, target, length=4):
    """Each end is a region and an address."""
    regions = short(0x130, source[0]) + short(0x131, target[0])
    return regions + long(0x30, source[1]) + long(0x31, target[1]) + long(0x32, length) + short(0x10)


def row(first, address):
    """Four int8 channels in the scratch memory. `first` is where the feature map's registers start."""
    tiles = [word for code in (0x10A, 0x10B, 0x10C) for word in short(code + first)]
    strides = [word for code in (4, 5, 6) for word in long(code + first, 4)]
    return short(0x10F + first, 1) + long(first, address) + tiles + strides


def absolute(source=0, target=16):
    sizes = short(0x111) + short(0x112) + short(0x113, 3)
    types = short(0x105, 1) + short(0x109) + short(0x114, 1) + short(0x118)
    activation = short(0x125) + short(0x126, 0xFF80) + short(0x127, 127)
    return row(0, source) + row(0x10, target) + sizes + types + activation + short(0x6, 6)


def run(words, **options):
    scratch = Region.blank("scratch memory", 32)
    scratch.write(Span.of_bytes(0, 4), np.array([-128, -3, 0, 5], np.int8).view(np.uint8))
    Simulator(payload(words, **options)).run([Region.constant("constants", CONSTANTS), scratch])
    return scratch.read(Span.of_bytes(16, 4)).view(np.int8).tolist()


def test_commands_written_by_hand_run():
    assert run([*absolute(), STOP]) == [127, 3, 0, 5]
    assert run([*absolute(0, 0), *short(0x12), *transfer((1, 0), (1, 16)), STOP]) == [127, 3, 0, 5]
    assert run([*transfer((0, 9), (1, 8)), DMA_WAIT, *absolute(8), STOP]) == [9, 10, 11, 12]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([0x3F, STOP], "command 0x003f is unknown"),
        ([*short(0x6, 33), STOP], "mode 33 of function is unknown"),  # which only a U85 has
        ([*short(0x122, 1 << 5), STOP], "bits 0x20 of the command 0x0122 are unknown"),
        (absolute(), "without a stop"),
        ([*absolute()[1:], STOP], "needs ifm.region, which no command has set"),
        ([*absolute(2), STOP], "elementwise command at .*between 2 and 6 of the scratch memory that nothing wrote"),
        ([*transfer((1, 8), (1, 0)), DMA_WAIT, *absolute(), STOP], "that nothing wrote"),
        ([*absolute(0, 30), STOP], "bytes 30 to 34 are outside the scratch memory, of 32 bytes"),
        ([*transfer((0, 14), (1, 0)), STOP], "outside the constants"),
        ([*transfer((1, 0), (0, 0)), STOP], "constants cannot be written"),
        ([*transfer((1, 0), (2, 0)), STOP], "region 2, which the runtime does not provide"),
        ([*transfer((0, 0), (1, 8)), *absolute(8), STOP], "does not wait for a transfer"),
        ([*absolute(), *transfer((0, 0), (1, 0)), STOP], "does not wait for an operation"),
        ([*absolute(0, 2), STOP], "overwrites an input"),
        ([*absolute()[:-1], *short(0x125, 16), *short(0x6, 6), STOP], "NPU's own memory that nothing wrote"),
    ],
)
def test_it_never_guesses(words, message):
    with pytest.raises(StreamError, match=message):
        run(words)


def test_an_unknown_npu_is_an_error():
    with pytest.raises(StreamError, match="no known NPU"):
        run([STOP], config=U55_128 | 3 << 28)


def half_up(value):
    return math.floor(value + Fraction(1, 2))


def twice(value, shift):
    """As gemmlowp does: to 31 fewer bits with halves up, and then the rest with halves away from zero."""
    if shift <= 31:
        return half_up(value)
    rest = Fraction(half_up(value * 2 ** (shift - 31)), 2 ** (shift - 31))
    return int(math.copysign(half_up(abs(rest)), rest))


ROUNDINGS = {
    "natural": lambda value, shift: half_up(value),
    "down": lambda value, shift: math.floor(value),
    "to_zero": lambda value, shift: math.trunc(value),
    "double": twice,
}


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_rounding_is_that_of_exact_fractions(mode):
    random = Random(0)
    for shift in (0, 1, 7, 31, 32, 33, 40, 63):
        for scale in (1, 1 << 30, 3 << 29, random.getrandbits(31), 2**32 - 3):
            values = [*range(-9, 10), 2**31 - 1, -(2**31), *(random.randint(-(10**6), 10**6) for _ in range(30))]
            expected = [ROUNDINGS[mode](Fraction(value * scale, 2**shift), shift) for value in values]
            assert scaled(np.array(values), scale, shift, mode).tolist() == expected


def compiled(seed, target):
    graph, inputs = random_layers(seed)
    setting = npu.Setting(target, "Shared_Sram", "int8")
    return next(npu.calls(npu.quantized(graph, inputs, setting), inputs, setting))


@pytest.fixture(scope="module", params=["ethos-u55-64", "ethos-u85-512"])
def call(request):
    """Three convolutions."""
    return compiled(138, request.param)


def test_weights_are_decoded_once_and_threads_share_them(call, monkeypatch):
    simulated = call.open()
    expected = [simulated(*sample) for sample in call.samples]
    monkeypatch.delattr(compression, "decode_standard")
    monkeypatch.delattr(compression, "decode_fast")
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(lambda sample: simulated(*sample), call.samples * 3)), expected * 3)


def test_a_damaged_command_gives_a_result_or_a_clear_error(call):
    stream, random, errors = vela.read_stream(memoryview(call.payload.data)), Random(0), 0
    for _ in range(60):
        commands = bytearray(stream.commands)
        commands[random.randrange(len(commands))] ^= 1 << random.randrange(8)
        regions = [Region.constant("constants", stream.weights), Region.filled("scratch", bytes(stream.scratch_size))]
        try:
            Simulator(bytes(commands)).run(regions)
        except LowtideError:
            errors += 1
    assert errors > 20


@pytest.fixture
def library(tmp_path):
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", tmp_path / "driver.so"]
    subprocess.run(["gcc", driver.FOLDER / "ethosu_driver.c", *flags], check=True)
    library = ctypes.CDLL(str(tmp_path / "driver.so"))
    library.ethosu_reserve_driver.restype = ctypes.c_void_p
    return library


def invoke(library, words, regions):
    handle, commands = ctypes.c_void_p(library.ethosu_reserve_driver()), payload(words)
    bases = (ctypes.c_uint64 * 2)(*(region.ctypes.data for region in regions))
    sizes = (ctypes.c_size_t * 2)(*map(len, regions))
    status = library.ethosu_invoke_v3(handle, commands, len(commands), bases, sizes, 2, None)
    library.ethosu_release_driver(handle)
    return status


def test_firmware_reaches_the_simulator_through_the_driver(library, monkeypatch, capfd):
    regions = [np.arange(16, dtype=np.int8), np.full(32, -7, np.int8)]
    for python, message in (("absent", "cannot start absent"), ("false", "lost the simulator's process")):
        monkeypatch.setenv("LOWTIDE_PYTHON", python)
        assert invoke(library, [*absolute(), STOP], regions) == -1
        assert message in capfd.readouterr().err
    monkeypatch.setenv("LOWTIDE_PYTHON", sys.executable)
    assert invoke(library, [*absolute(0, 30), STOP], regions) == -1
    assert "outside the memory of region 1" in capfd.readouterr().err
    assert invoke(library, [*transfer((0, 9), (1, 0)), *short(0x11), *absolute(4), STOP], regions) == 0
    assert regions[1].tolist() == [9, 10, 11, 12, *[-7] * 12, 7, 7, 7, 7, *[-7] * 12]
