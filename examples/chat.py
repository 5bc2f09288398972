"""Chat with SmolLM2, compiled through Transformers' static-cache wrapper. Without a message it reads standard input.

usage: python examples/chat.py [MESSAGE] [--precision w4] [--check]
"""

import argparse
import itertools
import os
import sys
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowtide

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNK, LONGEST_REPLY = 1024, 128, 256  # tokens


def compile_model(model, precision="float", context=CONTEXT, chunk=CHUNK):
    """One method, which takes from 1 to `chunk` tokens. The wrapper's buffers, the cache, become its state."""
    model.generation_config.update(use_cache=True, cache_implementation="static")
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=context)
    tokens = torch.export.Dim("tokens", min=1, max=chunk)
    return lowtide.compile(
        wrapper,
        example_kwargs={"input_ids": torch.zeros(1, 2, dtype=torch.long), "cache_position": torch.arange(2)},
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
        precision=precision,
    )


def generate(program, unread, position, chunk=CHUNK):
    """The likeliest next tokens, without end. The cache holds the `position` tokens that came before `unread`."""
    while True:
        read, unread = unread[:chunk], unread[chunk:]
        logits = program(input_ids=np.array([read]), cache_position=np.arange(position, position + len(read)))
        position += len(read)
        if not unread:
            unread = [int(logits[0, -1].argmax())]
            yield unread[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("message", nargs="?")
    parser.add_argument("--precision", default="float", choices=["float", "bfloat16", "w8", "w4"])
    parser.add_argument("--check", action="store_true", help="compare each reply with PyTorch's")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    program = compile_model(model, arguments.precision)
    print(program.report.summary(), file=sys.stderr)

    conversation, cached = [], []
    for message in [arguments.message] if arguments.message else sys.stdin:
        conversation.append({"role": "user", "content": message.strip()})
        prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=True)["input_ids"]
        if (room := min(CONTEXT - len(prompt), LONGEST_REPLY)) < 1:
            sys.exit(f"The conversation is longer than {CONTEXT} tokens.")
        known = len(list(itertools.takewhile(bool, map(int.__eq__, cached, prompt[:-1]))))
        reply, times, streamer = [], [], TextStreamer(tokenizer, skip_special_tokens=True)
        for token in generate(program, prompt[known:], known):
            reply.append(token)
            times.append(time.perf_counter())
            streamer.put(np.array([token]))
            if token == tokenizer.eos_token_id or len(reply) == room:
                break
        streamer.end()
        if len(reply) > 1:
            print(f"[{1 / np.median(np.diff(times)):.0f} tokens/s]", file=sys.stderr)
        if arguments.check:
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=room, do_sample=False)[0, len(prompt) :]
            if reply != expected.tolist():
                sys.exit(f"PyTorch replies otherwise: {tokenizer.decode(expected)}")
            print("[PyTorch gives the same tokens]", file=sys.stderr)
        conversation.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
        cached = prompt + reply[:-1]


if __name__ == "__main__":
    main()
