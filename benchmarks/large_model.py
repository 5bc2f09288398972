"""The memory that compiling a language model of a billion random parameters takes, and the time to open it.

usage: python -m benchmarks.large_model [--precision w4] [--layers 16]
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from examples.chat import compile_model

_OPEN = """
import resource, sys, time
start = time.perf_counter()
import lowtide
lowtide.load(sys.argv[1])
used = resource.getrusage(resource.RUSAGE_SELF)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(f"{time.perf_counter() - start:.2f} s ({used.ru_utime + used.ru_stime:.2f} s of CPU), {int(peak) >> 10:,} MiB")
"""


def random_model(layers: int) -> torch.nn.Module:
    """It has the shapes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--precision", default="w4")
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()

    model = random_model(arguments.layers)
    size, start = sum(parameter.nbytes for parameter in model.parameters()), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        compile_model(model, arguments.precision).save(path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(f"{size >> 20:,} MiB of float32 weights, in a file of {path.stat().st_size >> 20:,} MiB")
        print(f"Compiling: {time.process_time() - start:.0f} s of CPU, and a peak of {peak / size:.2f}x the weights")
        del model
        for cache in ("cold", "warm"):
            print(f"Opening from a {cache} cache: ", end="", flush=True)
            subprocess.run(
                [sys.executable, "-c", _OPEN, path], env=os.environ | {"LOWTIDE_CACHE_DIR": folder}, check=True
            )


if __name__ == "__main__":
    main()
