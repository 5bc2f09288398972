"""A language model in `w4` and `w8`, beside llama.cpp's Q4_0 and Q8_0: size, divergence and speed."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowtide
from benchmarks import llama_cpp
from benchmarks.peers import FOLDER
from lowtide.compiler import export

CONTEXT, PROMPT, REPLY = 1024, 128, 128  # tokens
CALIBRATED, JUDGED = 32, 16  # passages of a prompt's length
PEERS = {"w4": "Q4_0", "w8": "Q8_0"}

Rates = tuple[float, float]


class LastLogits(torch.nn.Module):
    """Like llama.cpp, it gives only the prediction that follows the prompt."""

    def __init__(self, wrapper: torch.nn.Module) -> None:
        super().__init__()
        self.wrapper = wrapper

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.wrapper(input_ids=input_ids, cache_position=cache_position)
        return logits[:, -1:]


def arguments(tokens: Any, position: int = 0) -> dict[str, np.ndarray]:
    return {"input_ids": np.array([tokens]), "cache_position": np.arange(position, position + len(tokens))}


def exported(module: torch.nn.Module) -> Any:
    length, example = torch.export.Dim("tokens", min=1, max=PROMPT), arguments([0, 0])
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    return export(module, None, shapes, example)


def passages(name: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """To calibrate on, from the first half of the text, and to judge on, from the second."""
    halves = np.array_split(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"], 2)
    calibrated, judged = (
        np.stack([half[start : start + PROMPT] for start in np.linspace(0, len(half) - PROMPT, count, dtype=int)])
        for half, count in zip(halves, (CALIBRATED, JUDGED), strict=True)
    )
    return calibrated, judged


def divergence(predict: Callable[[np.ndarray], Any], judged: np.ndarray, truths: list[torch.Tensor]) -> float:
    """The mean over all positions, in nats."""
    pairs = zip((torch.as_tensor(predict(tokens)).log_softmax(-1) for tokens in judged), truths, strict=True)
    return float(np.mean([(truth.exp() * (truth - ours)).sum(-1).mean() for ours, truth in pairs]))


def rates(model: Any, clock: Callable[[], float]) -> Rates:
    """As llama-bench times them: the better of two runs, and the reply starts from an empty cache."""

    def rate(calls: list[dict[str, np.ndarray]]) -> float:
        start = clock()
        for call in calls:
            model(**call)
        return sum(len(call["cache_position"]) for call in calls) / (clock() - start)

    prompt, reply = [arguments(range(PROMPT))], [arguments([position], position) for position in range(REPLY)]
    rate(prompt + reply[:1])
    return max(rate(prompt), rate(prompt)), max(rate(reply), rate(reply))


def print_quality(
    model: Any, wrapper: torch.nn.Module, files: dict[str, Path], text: str, targets: list[str], *, calibrates: bool
) -> None:
    def predicted(weights: dict[str, torch.Tensor], tokens: np.ndarray) -> torch.Tensor:
        logits: torch.Tensor = torch.func.functional_call(model, weights, torch.from_numpy(tokens)[None]).logits
        return logits

    source, (calibrated, judged) = exported(wrapper), passages(model.name_or_path, text)
    truths = [predicted({}, tokens).log_softmax(-1) for tokens in judged]
    print("| Weights | File, MB | Divergence |\n|---|--:|--:|")
    data = {"": None} | ({", calibrated": list(map(arguments, calibrated))} if calibrates else {})
    for precision, peer in PEERS.items():
        if path := files.get(precision):
            theirs = divergence(partial(predicted, llama_cpp.real_weights(model, path)), judged, truths)
            print(f"| {peer}, with float activations | {path.stat().st_size / 1e6:.1f} | {theirs:.4f} |")
        for target, label in product(targets, data):
            program = lowtide.compile(source, target=target, precision=precision, calibration=data[label])
            ours = divergence(lambda tokens, run=program: run(**arguments(tokens)), judged, truths)
            size = len(program.to_bytes()) / 1e6
            print(f"| `{precision}` on `{target}`{label} | {size:.1f} | {ours:.4f} |", flush=True)


def print_speed(
    wrapper: torch.nn.Module, files: dict[str, Path], programs: Path, threads: int, rounds: int, *, busy: bool
) -> None:
    source, clock = exported(LastLogits(wrapper)), time.process_time if busy else time.perf_counter
    print("| Tokens a second | Lowtide | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for precision, path in files.items():
        lowtide.compile(source, precision=precision).save(saved := FOLDER / f"language-{precision}.pte")
        model = lowtide.load(saved, threads=threads)
        peer = partial(llama_cpp.rate, programs, path, threads, busy=busy)
        turns = [(rates(model, clock), (peer(PROMPT, 0), peer(0, REPLY))) for _ in range(rounds)]
        for work, (ours, theirs) in zip(("reading a prompt", "generating"), np.max(turns, 0).T, strict=True):
            label = f"`{precision}` and {PEERS[precision]}, {work}"
            print(f"| {label} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)


def main(
    programs: Annotated[Path | None, typer.Argument()] = None,
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Path | None = None,
    threads: int = 2,
    rounds: int = 3,
    target: Annotated[list[str] | None, typer.Option(help="Repeatable, for the divergence. Default: cpu.")] = None,
    quality: bool = True,
    calibrated: bool = True,
    speed: bool = True,
    busy: bool = False,
) -> None:
    """PROGRAMS is the folder with llama-bench and llama-quantize. Without it, only Lowtide's divergence is measured.

    The default text is Python's own reference. On a `busy` machine, each engine has one thread and is timed
    by the CPU time that it takes.
    """
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    files = {it: llama_cpp.quantized_file(programs, model, kind, FOLDER) for it, kind in PEERS.items() if programs}
    model.generation_config.update(use_cache=True, cache_implementation="static")
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CONTEXT)
    if speed and programs:
        print_speed(wrapper, files, programs, 1 if busy else threads, rounds, busy=busy)
    if quality:
        prose = text.read_text() if text else "\n".join(topics.values())
        print_quality(model, wrapper, files, prose, target or ["cpu"], calibrates=calibrated)


if __name__ == "__main__":
    typer.run(main)
