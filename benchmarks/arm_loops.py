"""Estimates, by llvm-mca, of the hot loops that real networks get on Arm cores. Nothing is run."""

from __future__ import annotations

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph
from lowtide.kernels.emit.stages import emit_stage
from lowtide.kernels.link import compile_assembly
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import module_text

MCA = "llvm-mca-19"
CORES = ("cortex-a55", "neoverse-n1", "neoverse-v2")
KINDS = {"product": r"conv|linear|winograd F", "depthwise": r"depthwise", "pool": r"\w+ pool"}
_ARITHMETIC = re.compile(r"(fmla|fmul|fmax|fadd|[su]max|[su]?dot|bfdot|[su]mmla|bfmmla|[su]mlal2?|mla)\s")
_ITERATIONS = 30


class Estimate(NamedTuple):
    """Cycles for one turn of a loop: as it is, on its busiest unit, and for its arithmetic alone."""

    cycles: float
    busiest: float
    arithmetic: float


def _innermost_loops(assembly: str) -> Iterator[list[str]]:
    """Each block that branches back to its own label."""
    for label, block in re.findall(r"^(\.LBB\w+):\n(.*?)(?=^\.L)", assembly, re.MULTILINE | re.DOTALL):
        lines = [line.strip() for line in block.splitlines() if not line.strip().startswith(".")]
        ends = [at for at, line in enumerate(lines) if line.endswith(label)]
        if ends:
            yield lines[: ends[0] + 1]


def hot_loop(stage: Stage, processor: Processor) -> list[str]:
    """The innermost loop with the most arithmetic, if there is one."""
    text = emit_stage(stage, processor)
    assembly = compile_assembly(module_text({"void @kernel": text.body}, text.declarations, "kernel"), processor)
    return max(_innermost_loops(assembly), key=lambda loop: sum(map(bool, map(_ARITHMETIC.match, loop))), default=[])


def _bound(region: dict[str, Any]) -> float:
    """The cycles of the busiest pipeline, or of dispatch. The last instruction's entries are the totals."""
    totals = (
        it
        for it in region["ResourcePressureView"]["ResourcePressureInfo"]
        if it["InstructionIndex"] == len(region["Instructions"])
    )
    return float(max([region["SummaryView"]["BlockRThroughput"], *(it["ResourceUsage"] for it in totals)]))


def estimate(loop: list[str], processor: Processor) -> Estimate:
    regions = [loop, list(filter(_ARITHMETIC.match, loop)) or ["nop"]]
    source = "".join("\n".join(["# LLVM-MCA-BEGIN", *region, "# LLVM-MCA-END\n"]) for region in regions)
    features = ",".join(f"+{name}" for name in processor.features)
    command = [MCA, "-mtriple=aarch64", f"-mcpu={processor.cpu}", f"-mattr={features}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run([*command, "-json"], input=source, capture_output=True, text=True, check=True).stdout
    whole, arithmetic = json.loads(report)["CodeRegions"]
    return Estimate(whole["SummaryView"]["TotalCycles"] / _ITERATIONS, _bound(whole), _bound(arithmetic))


def heaviest_stages(graph: Graph, processor: Processor, count: int) -> Iterator[tuple[str, Stage, float]]:
    """Of each kind, the stages whose names have most cycles between them, with those cycles."""
    stages = plan_stages(graph, processor)
    for kind, pattern in KINDS.items():
        alike = defaultdict(list)
        for stage in stages:
            if re.match(pattern, stage.name):
                alike[stage.name if kind == "product" else stage.output.shape].append(stage)
        for same in sorted(alike.values(), key=lambda same: -sum(stage.cycles for stage in same))[:count]:
            yield kind, max(same, key=lambda stage: stage.cycles), sum(stage.cycles for stage in same)


def shares(graphs: list[Graph], processor: Processor, count: int, *, verbose: bool) -> dict[str, str]:
    """For each kind, its busiest unit's share of the time and its arithmetic's, weighted by the stages' cycles."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for graph in graphs:
        for kind, stage, weight in heaviest_stages(graph, processor, count):
            if loop := hot_loop(stage, processor):
                found = estimate(loop, processor)
                totals[kind] = [
                    total + weight * it / found.cycles for total, it in zip(totals[kind], found, strict=True)
                ]
                if verbose:
                    print(f"{processor.cpu} {stage.name} {stage.output.shape}:", *(f"{it:.1f}" for it in found))
    return {
        kind: f"{busiest / all:.0%} ({arithmetic / all:.0%})" for kind, (all, busiest, arithmetic) in totals.items()
    }


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Networks. Default: resnet18 and mobilenet_v2.")] = None,
    stages: Annotated[int, typer.Option(help="How many of each kind to take from a network.")] = 3,
    verbose: Annotated[bool, typer.Option(help="Print each loop's cycles and its two bounds.")] = False,
) -> None:
    """Print the share of a loop's cycles in which its busiest unit works, and in brackets that of its arithmetic."""
    from benchmarks import workloads

    print(f"| Core | Precision | {' | '.join(KINDS)} |\n|---|---|{'--:|' * len(KINDS)}")
    for precision in ("float", "bfloat16", "int8"):
        graphs = [workloads.network(name).graph(precision) for name in names or ["resnet18", "mobilenet_v2"]]
        for processor in (named_processor("aarch64-linux-gnu", core) for core in CORES):
            if precision != "bfloat16" or "bf16" in processor.features:
                found = shares(graphs, processor, stages, verbose=verbose)
                print(f"| {processor.cpu} | {precision} | {' | '.join(found.get(kind, '') for kind in KINDS)} |")


if __name__ == "__main__":
    typer.run(main)
