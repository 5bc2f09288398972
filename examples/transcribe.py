"""Turn English speech in a WAV file into text with Whisper. The program takes samples and gives tokens.

usage: python examples/transcribe.py FILE.wav [--precision w8] [--check]
"""

import argparse
import os
import sys
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

import numpy as np
import torch
from scipy import signal
from scipy.io import wavfile
from torch.nn.functional import scaled_dot_product_attention
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import lowtide

NAME = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Method(torch.nn.Module):
    """Both methods hold buffers of the same names, and so share them: each layer's keys and values."""

    def __init__(self, model, features):
        super().__init__()
        self.model, self.features, config = model, features, model.config
        self.heads = config.decoder_attention_heads
        for name, length in (("audio", config.max_source_positions), ("text", config.max_target_positions)):
            for buffer in (f"{name}_{part}_{at}" for part in ("keys", "values") for at in range(config.decoder_layers)):
                self.register_buffer(buffer, torch.zeros(1, self.heads, length, config.d_model // self.heads))

    def cache(self, name, layer):
        return getattr(self, f"{name}_keys_{layer}"), getattr(self, f"{name}_values_{layer}")

    def split(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Listen(Method):
    def forward(self, samples):
        size, hop = self.features.n_fft, self.features.hop_length
        power = torch.stft(samples, size, hop, window=torch.hann_window(size), return_complex=True)[:, :-1].abs() ** 2
        mel = (torch.tensor(self.features.mel_filters.T, dtype=torch.float32) @ power).clamp(min=1e-10).log10()
        audio = self.model.get_encoder()((torch.maximum(mel, mel.max() - 8)[None] + 4) / 4).last_hidden_state
        for at, layer in enumerate(self.model.get_decoder().layers):
            keys, values = self.cache("audio", at)
            keys.copy_(self.split(layer.encoder_attn.k_proj(audio)))
            values.copy_(self.split(layer.encoder_attn.v_proj(audio)))


class Decode(Method):
    def attend(self, attention, x, keys, values, mask=None):
        heads = scaled_dot_product_attention(self.split(attention.q_proj(x)), keys, values, mask)
        return attention.out_proj(heads.transpose(1, 2).flatten(2))

    def forward(self, token, position):
        decoder = self.model.get_decoder()
        x = (decoder.embed_tokens(token) + decoder.embed_positions.weight[position])[None]
        is_visible = torch.arange(self.model.config.max_target_positions) <= position[:, None]
        for at, layer in enumerate(decoder.layers):
            (keys, values), normal = self.cache("text", at), layer.self_attn_layer_norm(x)
            keys.index_copy_(2, position, self.split(layer.self_attn.k_proj(normal)))
            values.index_copy_(2, position, self.split(layer.self_attn.v_proj(normal)))
            x = x + self.attend(layer.self_attn, normal, keys, values, is_visible)
            x = x + self.attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *self.cache("audio", at))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.model.proj_out(decoder.layer_norm(x))[0, 0]


def compile_model(model, features, precision="float"):
    methods = {"listen": Listen(model, features).eval(), "decode": Decode(model, features).eval()}
    inputs = {"listen": (torch.zeros(features.n_samples),), "decode": (torch.tensor([0]), torch.tensor([0]))}
    return lowtide.compile(methods, inputs, precision=precision)


def transcribe(program, samples, prompt, generation):
    """The tokens for one window of audio, which is 30 seconds."""
    listen, decode = program.methods["listen"], program.methods["decode"]
    listen(np.pad(samples, (0, listen.inputs["samples"].size - len(samples))))
    tokens = list(prompt)
    for position in range(generation.max_length - 1):
        logits = decode(np.array([tokens[position]]), np.array([position]))
        if position + 1 >= len(prompt):
            is_first = position + 1 == len(prompt)
            logits[generation.suppress_tokens + generation.begin_suppress_tokens * is_first] = -np.inf
            if (token := int(logits.argmax())) == generation.eos_token_id:
                break
            tokens.append(token)
    return tokens[len(prompt) :]


def read_wav(path, rate):
    """One channel of float32 samples at this rate."""
    stored_rate, stored = wavfile.read(path)
    samples = stored.reshape(len(stored), -1).mean(1)
    if stored.dtype.kind != "f":
        half = 2.0 ** (8 * stored.itemsize - 1)
        samples = samples / half - (stored.dtype.kind == "u")
    return signal.resample_poly(samples, rate, stored_rate).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--precision", default="float", choices=["float", "bfloat16", "w8", "w4"])
    parser.add_argument("--check", action="store_true", help="compare the tokens with PyTorch's")
    arguments = parser.parse_args()

    processor, model = WhisperProcessor.from_pretrained(NAME), WhisperForConditionalGeneration.from_pretrained(NAME)
    features, tokenizer = processor.feature_extractor, processor.tokenizer
    samples = read_wav(arguments.file, features.sampling_rate)
    program = lowtide.load(compile_model(model.eval(), features, arguments.precision).to_bytes())
    print(program.report.summary(), file=sys.stderr)

    for window in np.split(samples, range(features.n_samples, len(samples), features.n_samples)):
        start = time.perf_counter()
        tokens = transcribe(program, window, tokenizer.convert_tokens_to_ids(PROMPT), model.generation_config)
        print(tokenizer.decode(tokens).strip())
        print(f"[{len(window) / features.sampling_rate:.1f} s in {time.perf_counter() - start:.2f} s]", file=sys.stderr)
        if arguments.check:
            mel = features(window, sampling_rate=features.sampling_rate, return_tensors="pt").input_features
            expected = model.generate(mel, language="en", task="transcribe")[0].tolist()
            if tokens != [token for token in expected if token not in tokenizer.all_special_ids]:
                sys.exit(f"PyTorch hears otherwise: {tokenizer.decode(expected)}")
            print("[PyTorch gives the same tokens]", file=sys.stderr)


if __name__ == "__main__":
    main()
