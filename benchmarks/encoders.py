"""Pretrained text and speech encoders in int8, against their float results."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from transformers import AutoModel, AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput

import lowtide
from examples import transcribe

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCE = re.compile(r"\b[A-Z][\w ,'-]{20,400}\.")
_LONGEST = 128  # tokens
_CALIBRATED = 64  # sentences
_TARGETS = ("cpu", "xnnpack")

app = typer.Typer()


class _Embedder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.model(tokens, mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


class _Listener(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, spectrogram: torch.Tensor) -> Any:
        return self.encoder(spectrogram).last_hidden_state


@app.command()
def text(files: list[Path], sentences: Annotated[int, typer.Option(min=1, help="To judge on, at most.")] = 200) -> None:
    """MiniLM with a dynamic length, on the sentences of some English text files."""
    found = sorted({it for file in files for it in _SENTENCE.findall(" ".join(file.read_text("utf-8").split()))})
    if len(found) <= _CALIBRATED:
        raise typer.BadParameter(f"the files have {len(found)} sentences, which leaves none to judge on")
    tokenizer, model = AutoTokenizer.from_pretrained(_EMBEDDER), _Embedder(AutoModel.from_pretrained(_EMBEDDER)).eval()
    chosen = np.random.default_rng(0).permutation(found)[: _CALIBRATED + sentences].tolist()
    encoded = (tokenizer(it, truncation=True, max_length=_LONGEST, return_tensors="pt") for it in chosen)
    calls = [(it.input_ids, it.attention_mask) for it in encoded]
    calibration, tests = calls[:_CALIBRATED], calls[_CALIBRATED:]
    length = torch.export.Dim("length", min=2, max=_LONGEST)
    exported = torch.export.export(model, calls[0], dynamic_shapes=({1: length}, {1: length}))
    exact = np.concatenate([model(*call).numpy() for call in tests])
    print("| Target | MB | Sentences | Mean cosine | Least cosine |\n|---|--:|--:|--:|--:|")
    for target in _TARGETS:
        program = lowtide.compile(exported, None, target, "int8", calibration)
        ours = np.concatenate([program(*call) for call in tests])
        cosines = (ours * exact).sum(1) / np.linalg.norm(ours, axis=1)
        size = len(program.to_bytes()) / 1e6
        print(f"| {target} | {size:.1f} | {len(tests)} | {cosines.mean():.4f} | {cosines.min():.4f} |", flush=True)


@app.command()
def speech(recording: Path, calibration: list[Path]) -> None:
    """Whisper's encoder before PyTorch's float decoder. All are WAV files of English speech."""
    processor = WhisperProcessor.from_pretrained(transcribe.NAME)
    model, features = WhisperForConditionalGeneration.from_pretrained(transcribe.NAME), processor.feature_extractor

    def spectrogram(path: Path) -> Any:
        samples = transcribe.read_wav(path, features.sampling_rate)
        return features(samples, sampling_rate=features.sampling_rate, return_tensors="pt").input_features

    def transcript(states: Any) -> str:
        tokens = model.generate(encoder_outputs=BaseModelOutput(torch.as_tensor(states)), language="en")
        return str(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())

    encoder, heard = _Listener(model).eval(), spectrogram(recording)
    exported, batches = torch.export.export(encoder, (heard,)), [(spectrogram(path),) for path in calibration]
    print(f"float: {transcript(encoder(heard))}")
    for target in _TARGETS:
        program = lowtide.compile(exported, None, target, "int8", batches)
        print(f"{target}: {transcript(program(heard))}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    app()
