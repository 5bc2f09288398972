"""llama.cpp as a peer: its files, its speed, and the weights that its formats stand for."""

from __future__ import annotations

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch


def _file_order(name: str, weights: np.ndarray, config: Any) -> np.ndarray:
    """llama.cpp rotates neighbouring pairs of a head's channels, where Transformers pairs its two halves."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weights
    return weights.reshape(-1, 2, config.head_dim // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _names(model: Any) -> dict[str, str]:
    """Each parameter's name in a file."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {name: names.get_name(name, try_suffixes=(".weight",)) for name, _ in model.named_parameters()}


def write_float(model: Any, path: Path) -> None:
    """A Llama model, without its tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, stored in _names(model).items():
        writer.add_tensor(stored, _file_order(name, model.get_parameter(name).detach().numpy(), config))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_file(programs: Path, model: Any, kind: str, folder: Path) -> Path:
    """`programs` is the folder with `llama-quantize`. The file is kept, for the next run."""
    stem = model.name_or_path.replace("/", "-")
    exact, path = folder / f"{stem}.gguf", folder / f"{stem}-{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_float(model, exact)
        subprocess.run([programs / "llama-quantize", exact, path, kind], check=True, capture_output=True)
        exact.unlink()
    return path


def real_weights(model: Any, path: Path) -> dict[str, torch.Tensor]:
    """The model's parameters, as the file has rounded them."""
    stored = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in gguf.GGUFReader(path).tensors}
    result = {}
    for name, theirs in _names(model).items():
        rows = _file_order(name, np.arange(len(stored[theirs]))[:, None], model.config).ravel()
        result[name] = torch.from_numpy(stored[theirs][np.argsort(rows)])
    return result


def _bench(programs: Path, path: Path, threads: int, prompt: int, reply: int, repeats: int) -> tuple[Any, float]:
    """Its results, and the CPU time that it took."""
    options = {"-m": path, "-t": threads, "-p": prompt, "-n": reply, "-r": repeats, "-o": "json"}
    command = [programs / "llama-bench", *(str(word) for pair in options.items() for word in pair)]
    before = os.times()
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    after = os.times()
    return results, after.children_user + after.children_system - before.children_user - before.children_system


def rate(programs: Path, path: Path, threads: int, prompt: int, reply: int, *, busy: bool) -> float:
    """Tokens a second, in reading a `prompt` or in generating a `reply`. If `busy`, a second is one of CPU time."""
    run = partial(_bench, programs, path, threads, prompt, reply)
    if not busy:
        return float(max(run(2)[0][0]["samples_ts"]))
    extra = 6 if prompt else 2  # the difference leaves out loading and warming up
    return extra * (prompt + reply) / (run(1 + extra)[1] - run(1)[1])
