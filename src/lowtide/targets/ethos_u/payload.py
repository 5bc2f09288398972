"""Compiles a partition to a payload, in the forms that Vela estimates to be the quickest."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lowtide.errors import VendorError
from lowtide.formats.vela import in_order_of_places, write_stream
from lowtide.ir import Graph, Node, Origin
from lowtide.ir.rewrite import Rule, try_rule
from lowtide.runtime.arm.npu import MissingWaitError
from lowtide.targets.base import Payload
from lowtide.targets.ethos_u import check, vela
from lowtide.targets.ethos_u.alternatives import varied
from lowtide.targets.ethos_u.settings import Settings
from lowtide.targets.tosa.common import Keep
from lowtide.targets.tosa.emit import emit_graph
from lowtide.targets.tosa.serialize import places_of
from lowtide.targets.tosa.tensors import Tensor

LEAST_CYCLES = 20_000  # of the layers that have another form, to be worth running Vela again
_SPECS = ("accelerator_config", "system_config", "memory_mode")


class _Draft(NamedTuple):
    payload: Payload
    files: dict[str, bytes]  # its TOSA and all that Vela wrote, by the end of each name

    @property
    def cycles(self) -> int:
        return self.payload.estimates["cycles"]

    def cycles_by_layer(self) -> Counter[Origin]:
        totals: Counter[Origin] = Counter()
        for layer, cycles, _ in self.payload.steps:
            totals[layer] += cycles
        return totals

    def is_better_than(self, other: _Draft) -> bool:
        ours, theirs = self.payload.estimates, other.payload.estimates
        return self.cycles < other.cycles and all(ours[key] <= theirs[key] for key in ("sram_bytes", "scratch_bytes"))


@dataclass(frozen=True)
class Compiler:
    settings: Settings
    flags: tuple[str, ...]  # for Vela, beside the settings
    tune: Callable[[Tensor], Tensor]
    alternatives: Sequence[Rule]

    def __call__(self, tosa: bytearray, graph: Graph, keep: Keep) -> Payload:
        try:
            return self._quickest(tosa, graph, keep)
        except VendorError as error:
            if not isinstance(error.__cause__, MissingWaitError):
                raise
        # Vela loses track of what the second image of a batch of two reads, and may fetch weights over it too soon.
        return replace(self, flags=(*self.flags, vela.READ_WEIGHTS_IN_PLACE))._quickest(tosa, graph, keep)

    def _quickest(self, tosa: bytearray, graph: Graph, keep: Keep) -> Payload:
        def checked(draft: _Draft) -> Payload:
            for ending, data in draft.files.items():
                keep(ending, data)
            check.require_faithful(draft.payload, plain.files[".tosa"], graph)
            return draft.payload

        plain = self._draft(tosa, graph)
        with contextlib.suppress(VendorError):  # a form that Vela fails on is simply not chosen
            if better := [draft for draft in self._variants(graph, plain) if draft.is_better_than(plain)]:
                return checked(min(better, key=lambda draft: draft.cycles))
        return checked(plain)

    def _variants(self, graph: Graph, plain: _Draft) -> Iterator[_Draft]:
        """First all layers take their other form, and then only those that gained by it."""

        def draft(layers: Collection[Origin]) -> _Draft:
            other = varied(graph, self.alternatives, layers)
            return self._draft(emit_graph(other, self.tune), other)

        before = plain.cycles_by_layer()
        timed = (node for node in graph.operations if before[node.origin])
        layers = {node.origin for node in timed if any(try_rule(rule, node) for rule in self.alternatives)}
        if not layers or sum(before[layer] for layer in layers) < LEAST_CYCLES:
            return
        yield (every := draft(layers))
        gaining = _gaining(graph, layers, before, every.cycles_by_layer())
        if gaining and gaining != layers:
            yield draft(gaining)

    def _draft(self, tosa: bytearray, graph: Graph) -> _Draft:
        compiled = vela.compile_tosa(tosa, self.settings, self.flags)
        stream, order = in_order_of_places(compiled.stream) if compiled.stream.is_for_linux else (compiled.stream, [])
        specs = {key: getattr(self.settings, key).encode() for key in _SPECS}
        layers = (graph.nodes[at].origin for at in places_of(tosa, [step.operator for step in compiled.steps]))
        steps = [(layer, step.cycles, step.sram_bytes) for layer, step in zip(layers, compiled.steps, strict=True)]
        payload = Payload(
            "EthosUBackend", write_stream(stream), specs, estimates=compiled.estimates, order=order, steps=steps
        )
        return _Draft(payload, compiled.files | {".tosa": bytes(tosa)})


def _gaining(graph: Graph, layers: set[Origin], before: Counter[Origin], after: Counter[Origin]) -> set[Origin]:
    """A form also sets how its result lies in memory, so a layer answers for those after it that have no other form."""
    answering: dict[Node, Origin | None] = {}
    for node in graph.nodes:
        inherited = next(filter(None, map(answering.get, node.inputs)), None)
        answering[node] = node.origin if node.origin in layers else inherited
    saved: Counter[Origin | None] = Counter()
    for layer, answers in {node.origin: answering[node] for node in graph.operations}.items():
        saved[answers] += before[layer] - after[layer]
    return {layer for layer in layers if saved[layer] > 0}
