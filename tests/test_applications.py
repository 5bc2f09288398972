"""The example applications, on tiny models with random weights, give PyTorch's tokens and boxes."""

import copy
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.oracle import assert_results_match, pytorch_results
from transformers.integrations.executorch import convert_and_export_with_cache

import lowtide

pytestmark = pytest.mark.filterwarnings("ignore")


def example(name):
    torch.manual_seed(0)
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))


def language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 97}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.eos_token_id = None
    return model


def likeliest(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def test_chat():
    chat, model, prompt = example("chat"), language_model(), [5, 9, 2, 71, 30]
    reference = copy.deepcopy(model)
    program = lowtide.load(chat.compile_model(model, context=24, chunk=4).to_bytes())
    reply = list(itertools.islice(chat.generate(program, prompt, 0, chunk=4), 6))
    assert reply == likeliest(reference, prompt, 6) and len(set(reply)) > 2
    # The next turn reads only what the cache lacks.
    later = list(itertools.islice(chat.generate(program, [reply[-1], 3, 4, 8], len(prompt) + 5, chunk=4), 4))
    assert later == likeliest(reference, [*prompt, *reply, 3, 4, 8], 4)


def test_a_language_model_that_transformers_exports_runs_on_the_stock_runtime():
    chat, model = example("chat"), language_model()
    expected = likeliest(model, [5, 9], 5)
    model.generation_config.update(cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 8})
    tokens = torch.export.Dim("tokens", max=4)
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    exported = convert_and_export_with_cache(model, torch.tensor([[1, 2]]), torch.arange(2), shapes)
    program = lowtide.compile(exported, target="xnnpack")
    assert list(itertools.islice(chat.generate(program, [5, 9], 0), 5)) == expected


def test_transcribe():
    transcribe = example("transcribe")
    layers = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"vocab_size": 60, "d_model": 16, "max_source_positions": 50, "max_target_positions": 10}
    config = transformers.WhisperConfig(**layers, **tokens, **sizes, init_std=0.5)
    model, features = (
        transformers.WhisperForConditionalGeneration(config).eval(),
        transformers.WhisperFeatureExtractor(chunk_length=1),
    )
    program = transcribe.compile_model(model, features)
    generation = SimpleNamespace(max_length=10, suppress_tokens=[1], begin_suppress_tokens=[], eos_token_id=1)
    for length in (16000, 9001):
        samples = torch.randn(length).numpy() * np.hanning(length).astype(np.float32)
        tokens = transcribe.transcribe(program, samples, [2, 3], generation)
        mel = features(samples, sampling_rate=16000, return_tensors="pt").input_features
        logits = model(mel, decoder_input_ids=torch.tensor([[2, 3, *tokens[:-1]]])).logits[0, 1:]
        assert len(tokens) == 8 and tokens == logits.index_fill(1, torch.tensor(1), -torch.inf).argmax(1).tolist()


def test_detect():
    detect = example("detect")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    layers = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=12, num_labels=3, init_std=0.5, **layers
    )
    detector, pixels = detect.Detector(transformers.DetrForObjectDetection(config), 0).eval(), torch.randn(1, 3, 40, 56)
    detector.threshold = float(pytorch_results(detector, (pixels,))[0][5:7].mean())
    found = lowtide.compile(detector, (pixels,)).run(pixels)
    assert len(found[0]) == 6
    assert_results_match(found, pytorch_results(detector, (pixels,)), 1e-4)
