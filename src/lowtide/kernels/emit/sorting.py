"""The code that sorts, or finds the first few cells in order.

Each cell has an unsigned key that rises in the wanted order. Once there are enough candidates, the worst of those that
are wanted bars every later cell that is no better, so most of a long row costs one comparison for a vector.
"""

from __future__ import annotations

import operator

from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.rooms import room_of
from lowtide.kernels.emit.walks import nest
from lowtide.kernels.plan.sequences import SortPlan
from lowtide.kernels.ssa.lanes import fold_lanes
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_DIGITS = 256


def _keys(values: SsaValue, descending: bool) -> SsaValue:
    """Both zeros have one key, and so have all NaNs."""
    if values.is_float:
        bits = values.bitcast("i32")
        magnitude = bits & _MAGNITUDE
        values = (magnitude > _INFINITY).select(_MAGNITUDE, (bits < 0).select(-magnitude, magnitude))
    sign = -(1 << (int(values.element[1:]) - 1))
    return values ^ (~sign if descending else sign)


class _Sorter:
    """Of one row. Sorting moves the candidates between two lists: `lists` has the present one, then the spare one."""

    def __init__(self, kernel: Kernel, plan: SortPlan, row: Position) -> None:
        self.kernel, self.plan, self.row = kernel, plan, row
        self.key_bytes = plan.entry_bytes // 2
        self.entry, self.key = f"i{8 * plan.entry_bytes}", f"i{8 * self.key_bytes}"
        self.width = max(kernel.lanes // 2, 1) if self.entry == "i64" else 1  # entries in a vector

    def slot(self, entries: SsaValue, index: Index) -> SsaValue:
        return self.kernel.address(entries, index, self.plan.entry_bytes)

    def key_at(self, entries: SsaValue, index: Index) -> SsaValue:
        return self.kernel.address(self.slot(entries, index), self.key_bytes)

    def keys(self, at: Index, count: int) -> SsaValue:
        axis = self.plan.op.axis
        values = self.kernel.get(self.plan.x, VectorSite({**self.row, (axis,): at}, axis, count))
        return _keys(values, self.plan.op.descending)

    def append(self, entries: SsaValue, filled: SsaValue, key: SsaValue, position: SsaValue) -> None:
        entry = (key.convert("zext", self.entry) << 8 * self.key_bytes) | position.convert("zext", self.entry)
        self.kernel.store(self.slot(entries, Offset(filled)), entry)

    def append_lanes(
        self, entries: SsaValue, filled: SsaValue, keys: SsaValue, at: SsaValue, mask: SsaValue
    ) -> SsaValue:
        """At least one lane is in the mask."""
        kernel = self.kernel
        spilled = kernel.stack(keys.lanes * self.key_bytes)
        kernel.store(spilled, keys)
        state = [filled, mask.bitcast(f"i{mask.lanes}", 0).convert("zext", "i64")]
        with kernel.repeat(state) as again:
            filled, left = state
            lane = kernel.intrinsic("llvm.cttz.i64", "i64", 0, [left, kernel.constant(1, "i1")])
            key = kernel.load(kernel.address(spilled, Offset(lane), self.key_bytes), self.key)
            self.append(entries, filled, key, at + lane)
            state[:] = filled + 1, left & (left - 1)
            again.append(state[1].differs(0))
        return state[0]

    def gather(self, entries: SsaValue, at: SsaValue, filled: SsaValue, bar: SsaValue) -> list[SsaValue]:
        """Append candidates from cell `at` on, until the list is full or the row ends. Gives both counts anew."""
        kernel, lanes = self.kernel, self.kernel.lanes
        length = kernel.integer(self.plan.x.shape[self.plan.op.axis])
        is_first, bars = filled.equals(0), bar.splat(lanes)
        state = [at, filled]
        with kernel.when(at + lanes <= length, state), kernel.repeat(state) as again:
            at, *counts = state
            keys = self.keys(Offset(at), lanes)
            mask = keys.below_unsigned(bars) | is_first.splat(lanes)
            with kernel.when(mask.any(), counts):
                counts[0] = self.append_lanes(entries, counts[0], keys, at, mask)
            state[:] = at + lanes, counts[0]
            again.append((state[0] + lanes <= length) & (counts[0] < self.plan.capacity))
        with kernel.when(state[0] + lanes > length, state):
            counts = state[1:]
            for cell in kernel.loop(Offset(state[0]), Offset(length), 1, counts):
                key = self.keys(cell, 1).lane(0)
                self.append(entries, counts[0], key, kernel.integer(cell))
                counts[0] += (key.below_unsigned(bar) | is_first).convert("zext", "i64")
            state[:] = length, counts[0]
        return state

    def add_fillers(self, entries: SsaValue, count: Offset) -> None:
        """So that whole vectors can be read. A filler is below nothing."""
        self.kernel.store(self.slot(entries, count), self.kernel.constant(-1, self.entry, self.width))

    def count_below(self, entries: SsaValue, count: Offset, key: SsaValue) -> SsaValue:
        kernel = self.kernel
        bars = (key.convert("zext", self.entry) << 8 * self.key_bytes).splat(self.width)
        totals = [kernel.constant(0, "i64", self.width)]
        for first in kernel.loop(0, count, self.width, totals, entered=True):
            is_below = kernel.load(self.slot(entries, first), self.entry, self.width).below_unsigned(bars)
            totals[0] -= is_below.convert("sext", "i64")
        return fold_lanes(totals, operator.add).lane(0)

    def select(self, entries: SsaValue, count: Offset, wanted: SsaValue) -> SsaValue:
        """Keep the best entries, as they lie, and give the worst key among them. It is found a bit at a time."""
        kernel = self.kernel
        self.add_fillers(entries, count)
        found = [kernel.constant(0, self.key)]
        for step in kernel.loop(0, 8 * self.key_bytes, 1, found):
            bit = kernel.integer(8 * self.key_bytes - 1 - step).convert("trunc", self.key)
            trial = found[0] | (bit.like(1) << bit)
            found[0] = (self.count_below(entries, count, trial) < wanted).select(trial, found[0])
        (bar,) = found
        state = [kernel.integer(0), wanted - self.count_below(entries, count, bar)]
        for index in kernel.loop(0, count, 1, state, entered=True):
            (kept, ties), key = state, kernel.load(self.key_at(entries, index), self.key)
            kernel.store(self.slot(entries, Offset(kept)), kernel.load(self.slot(entries, index), self.entry))
            is_kept = key.below_unsigned(bar) | (key.equals(bar) & (ties > 0))
            state[:] = kept + is_kept.convert("zext", "i64"), ties - key.equals(bar).convert("zext", "i64")
        return bar

    def sort_by_ranks(self, lists: list[SsaValue], count: Offset) -> list[SsaValue]:
        """No two entries are equal, so each belongs after as many as are below it. Nothing branches on the data."""
        kernel, (entries, spare) = self.kernel, lists
        width = self.width
        self.add_fillers(entries, count)
        for first in kernel.loop(0, count, width, entered=True):
            own = kernel.load(self.slot(entries, first), self.entry, width)
            ranks = [kernel.constant(0, "i64", width)]
            for other in kernel.loop(0, count, 1, ranks, entered=True):
                is_below = kernel.load(self.slot(entries, other), self.entry).splat(width).below_unsigned(own)
                ranks[0] -= is_below.convert("sext", "i64")
            for lane in range(width):  # the fillers all go to the slot after the last
                kernel.store(self.slot(spare, Offset(ranks[0].lane(lane))), own.lane(lane))
        return [spare, entries]

    def sort_by_digits(self, lists: list[SsaValue], count: Offset) -> list[SsaValue]:
        """A radix sort on the bytes of the key, lowest first. It keeps ties in order, and skips a shared byte."""
        kernel = self.kernel
        starts = kernel.stack(4 * _DIGITS)

        def counter(entries: SsaValue, index: Index, byte: Index) -> SsaValue:
            digit = kernel.load(kernel.address(self.key_at(entries, index), byte), "i8")
            return kernel.address(starts, Offset(digit.convert("zext", "i64")), 4)

        def advance(pointer: SsaValue) -> SsaValue:
            before = kernel.load(pointer, "i32")
            kernel.store(pointer, before + 1)
            return before.convert("zext", "i64")

        for byte in kernel.loop(0, self.key_bytes, 1, lists):
            entries, spare = lists
            for digit in kernel.loop(0, _DIGITS, kernel.lanes):
                kernel.store(kernel.address(starts, digit, 4), kernel.constant(0, "i32", kernel.lanes))
            for index in kernel.loop(0, count, entered=True):
                advance(counter(entries, index, byte))
            alike = kernel.load(counter(entries, 0, byte), "i32").convert("zext", "i64")
            with kernel.when(alike < count.value, lists):
                total = [kernel.constant(0, "i32")]
                for digit in kernel.loop(0, _DIGITS, 1, total):
                    size = kernel.load(pointer := kernel.address(starts, digit, 4), "i32")
                    kernel.store(pointer, total[0])
                    total[0] += size
                for index in kernel.loop(0, count, entered=True):
                    entry = kernel.load(self.slot(entries, index), self.entry)
                    kernel.store(self.slot(spare, Offset(advance(counter(entries, index, byte)))), entry)
                lists[:] = spare, entries
        return lists

    def first_in_order(self, wanted: SsaValue) -> SsaValue:
        """The list that starts with the wanted entries, of which there is at least one."""
        kernel, plan = self.kernel, self.plan
        sort, room = self.sort_by_ranks if plan.by_ranks else self.sort_by_digits, room_of(kernel, plan.room, self.row)
        state = [kernel.integer(0), kernel.integer(0), kernel.constant(0, self.key), room, self.slot(room, plan.slots)]
        with kernel.repeat(state) as again:
            at, filled, bar, *lists = state
            at, filled = self.gather(lists[0], at, filled, bar)
            if plan.selects:
                bar = self.select(lists[0], Offset(filled), wanted)
            else:
                lists = sort(lists, Offset(filled))
                bar = kernel.load(self.key_at(lists[0], Offset(wanted, -1)), self.key)
            state[:] = at, wanted, bar, *lists
            again.append(at < kernel.integer(plan.x.shape[plan.op.axis]))
        return (sort(lists, Offset(wanted)) if plan.selects else lists)[0]


def emit_sort(kernel: Kernel, plan: SortPlan) -> None:
    output, wanted = plan.room.output, kernel.integer(plan.op.count)
    with kernel.when(wanted > 0):
        for row, _ in nest(kernel, plan.loops, {}):
            sorter = _Sorter(kernel, plan, row)
            entries = sorter.first_in_order(wanted)
            for index in kernel.loop(0, plan.op.count, entered=True):
                position = kernel.load(sorter.slot(entries, index), sorter.key).convert("zext", "i64")
                kernel.store(kernel.pointer(output, offset_of(output, {**row, (plan.op.axis,): index})), position)
