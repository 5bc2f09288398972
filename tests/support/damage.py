"""Seeded damage to a `.pte` file that gets past its checksum."""

import json
import zlib
from dataclasses import replace
from random import Random

from lowtide.formats import container, pte

_WORDS = (0, 1, 2, 0x7F, 0xFF, 0xFFFF, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF)
_VALUES = (None, True, -1, 0, 1 << 70, 1e308, float("nan"), "", "<script>\x1b\ud800", [], [[]], {}, ["tensor"])


def _in_the_flatbuffer(file, random):
    damaged = memoryview(bytearray(file))
    size = len(container.unpack(memoryview(file))[0])
    for _ in range(random.choice([1, 1, 2, 4])):
        position = random.randrange(size - 4)
        if random.random() < 0.5:
            damaged[position] ^= 1 << random.randrange(8)
        else:
            damaged[position & ~3 : (position & ~3) + 4] = random.choice(_WORDS).to_bytes(4, "little")
    container.reseal(damaged)
    return bytes(damaged)


def _change_one_value(tree, random):
    key = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and random.random() < 0.8:
        _change_one_value(tree[key], random)
    elif random.random() < 0.2:
        del tree[key]
    else:
        tree[key] = random.choice(_VALUES)


def _in_the_manifest(file, random):
    program = pte.read_program(memoryview(file))
    key = random.choice(["lowtide.tensors", "lowtide.signature", "lowtide.report"])
    data = bytearray(program.named_data[key])
    if key == "lowtide.tensors" or random.random() < 0.1:
        data[random.randrange(len(data))] = random.choice(b'0123456789-[]{},"\0')
    else:
        _change_one_value(tree := json.loads(zlib.decompress(data)), random)
        data = zlib.compress(json.dumps(tree).encode())
    return bytes(pte.write_program(replace(program, named_data={**program.named_data, key: data})))


def resealed_damage(file, seed):
    random = Random(seed)
    return random.choice([_in_the_flatbuffer, _in_the_manifest])(file, random)
