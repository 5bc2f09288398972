import itertools
from random import Random

import pytest

from lowtide.ir.memory import Lifetime, plan_memory


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_overlap(seed):
    random = Random(seed)
    starts = [random.randrange(30) for _ in range(40)]
    buffers = [Lifetime(random.choice((0, 1, 64, 100, 1000)), first, first + random.randrange(8)) for first in starts]
    offsets, total = plan_memory(buffers)
    placed = list(zip(buffers, offsets, strict=True))
    assert all(offset % 64 == 0 and offset + buffer.size <= total for buffer, offset in placed)
    for (a, a_offset), (b, b_offset) in itertools.combinations(placed, 2):
        together = a.first <= b.last and b.first <= a.last
        assert not together or min(a_offset + a.size, b_offset + b.size) <= max(a_offset, b_offset)


def test_a_chain_needs_two_buffers():
    assert plan_memory([Lifetime(128, step, step + 1) for step in range(5000)])[1] == 256
