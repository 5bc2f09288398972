"""What plans and schedules believe that things cost. It decides speed, and never whether a result is right."""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE = 64


@dataclass(frozen=True)
class MachineModel:
    """One core and its caches. The defaults are fitted to an x86-64 server; docs/kernels.md says how."""

    # Bytes.
    nearest_cache: int = 32 << 10
    private_cache: int = 512 << 10  # what a core can count on having to itself
    shared_cache: int = 20 << 20
    skipping_bytes: int = 0  # of weights in a block of a product that skips zeros, where that was measured to gain
    # Lines in each set of the nearest cache.
    nearest_ways: int = 8

    # Bytes a cycle, to one core.
    private_rate: float = 32
    shared_rate: float = 16
    memory_rate: float = 4
    prefetched_rate: float = 4  # from memory, for weights that are asked for ahead
    remote_rate: float = 2  # from another core's cache

    # Vector instructions a cycle.
    arithmetic_rate: float = 2
    load_rate: float = 2
    pairs_products: bool = False  # it has adders of its own, and was measured to gain from the paired microkernel

    # Cycles.
    multiply_add_latency: float = 4
    loop_cycles: float = 0.3  # a turn of a product's innermost loop, beyond its loads and arithmetic
    tile_cycles: float = 20  # starting and finishing a tile of a product
    transform_cycles: float = 4  # a vector through one of Winograd's transforms
    row_cycles: float = 60  # combining a row's lanes, in a softmax or a normalisation
    call_cycles: float = 100
    barrier_cycles: float = 2500  # threads meeting at the end of a step
    least_shared_cycles: float = 10_000  # a shorter stage is quicker on one thread
    least_task_cycles: float = 40_000  # a thread's share is cut further only into tasks this long

    # Fractions of a product's time that the height of its tile adds.
    short_tile_rows: int = 6
    short_tile_penalty: float = 0.02  # for the square of the rows lacking: it wants weights faster than they come
    tall_tile_rows: int = 9
    tall_tile_penalty: float = 0.03  # it walks more rows at once than the prefetchers follow
    conflict_penalty: float = 0.3  # its rows evict one another from one set of the nearest cache
    ragged_penalty: float = 0.02  # bands of whole lines end in a partial tile

    @property
    def resident_bytes(self) -> int:
        """How much can stay in the nearest cache while other data streams through."""
        return self.nearest_cache * 3 // 4

    @property
    def conflict_stride(self) -> int:
        """Addresses this far apart share a set of the nearest cache."""
        return self.nearest_cache // self.nearest_ways
