"""Whisper in `w8`, from samples to tokens, beside CTranslate2 in int8. Both decode greedily."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import torch
import typer
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import lowtide
from benchmarks.peers import FOLDER
from benchmarks.timing import alternate, least_cpu_times
from examples import transcribe as example


def main(
    recordings: list[Path], name: str = example.NAME, threads: int = 2, rounds: int = 3, busy: bool = False
) -> None:
    """RECORDINGS are WAV files of English speech, of which the first 30 seconds are used.

    On a `busy` machine, each engine has one thread and is timed by the CPU time that it takes.
    """
    threads, timed = (1, least_cpu_times) if busy else (threads, alternate)
    torch.set_num_threads(threads)  # for the spectrogram, which CTranslate2 leaves to its caller
    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    features, tokenizer = processor.feature_extractor, processor.tokenizer
    prompt = tokenizer.convert_tokens_to_ids(example.PROMPT)
    stored = example.compile_model(model.eval(), features, "w8").to_bytes()
    program = lowtide.load(stored, threads=threads)
    if not (folder := FOLDER / f"{name.replace('/', '-')}-int8").exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="int8")
    peer = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=threads)

    def ours(samples: np.ndarray) -> list[int]:
        return example.transcribe(program, samples, prompt, model.generation_config)

    def theirs(samples: np.ndarray) -> list[int]:
        spectrogram = features(samples, sampling_rate=features.sampling_rate, return_tensors="np").input_features
        given = ctranslate2.StorageView.from_array(np.ascontiguousarray(spectrogram))
        return list(peer.generate(given, [prompt], beam_size=1)[0].sequences_ids[0])

    print(f"Files: {len(stored) / 1e6:.1f} MB and {(folder / 'model.bin').stat().st_size / 1e6:.1f} MB\n")
    print("| Speech, s | Tokens | Lowtide, ms | CTranslate2, ms | Ratio | Same tokens |\n|--:|--:|--:|--:|--:|---|")
    for path in recordings:
        samples = example.read_wav(path, features.sampling_rate)[: features.n_samples]
        tokens = ours(samples)
        times = timed({"ours": partial(ours, samples), "theirs": partial(theirs, samples)}, rounds)
        cells = f"{times['ours'] * 1e3:.0f} | {times['theirs'] * 1e3:.0f} | {times['theirs'] / times['ours']:.2f}"
        same = "yes" if tokens == theirs(samples) else "no"
        print(f"| {len(samples) / features.sampling_rate:.1f} | {len(tokens)} | {cells} | {same} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
