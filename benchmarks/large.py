"""A language model of 1.1 billion random weights in `w4`: the memory to compile it, and the time to open it."""

from __future__ import annotations

import resource
import subprocess
import sys
import time

import torch
import typer
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowtide
from benchmarks.language import CONTEXT, LastLogits, exported
from benchmarks.peers import FOLDER

_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
_OPEN = """
import re, sys, time, numpy, lowtide.runtime.cpu
start = time.perf_counter()
model = lowtide.load(sys.argv[1])
seconds = time.perf_counter() - start
assert numpy.isfinite(model(input_ids=numpy.array([[1, 2]]), cache_position=numpy.arange(2))).all()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{seconds:.2f} s, with a peak of {peak * 1024 / 1e9:.2f} GB")
"""


def random_model() -> torch.nn.Module:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**_SIZES))
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.uniform_(-0.03, 0.03)
    model.generation_config.update(use_cache=True, cache_implementation="static")
    return LastLogits(TorchExportableModuleWithStaticCache(model.eval(), batch_size=1, max_cache_len=CONTEXT))


def main() -> None:
    """The peak is the whole process's, with PyTorch and the float model."""
    model, path = random_model(), FOLDER / "large.pte"
    size, start = sum(it.nbytes for it in model.parameters()), time.process_time()
    FOLDER.mkdir(parents=True, exist_ok=True)
    lowtide.compile(exported(model), precision="w4").save(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Float weights: {size / 1e9:.2f} GB. File: {path.stat().st_size / 1e9:.2f} GB")
    print(f"Compiling: {time.process_time() - start:.0f} s of CPU, with a peak of {peak / size:.2f} times the weights")
    del model
    for label in ("Opening at first", "Opening again"):
        print(f"{label}: {subprocess.check_output([sys.executable, '-c', _OPEN, path], text=True).strip()}")


if __name__ == "__main__":
    typer.run(main)
