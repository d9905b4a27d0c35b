"""PyTorch's side of gpu_check.py: times GPT-2 in bf16, and prints one JSON object."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from torch_peer import train
from workloads import GPU_DECODE, GPU_TRAIN, REHEARSAL_DECODE, REHEARSAL_TRAIN, Decoding, Workload


def time_training(shape: Workload, data: Path, compiled: bool, device: str) -> dict[str, object]:
    # PyTorch's GEMMs are much faster with a padded vocabulary, so it gets one, as it would from any user.
    padded = replace(shape, vocab=-(-shape.vocab // 64) * 64)
    return train(padded, data, compiled, device, mixed=True)


def time_decoding(shape: Workload, lengths: Decoding, compiled: bool, device: str) -> dict[str, object]:
    """Greedy tokens a second after the first. Compiled, it uses a static cache and CUDA graphs."""
    config = GPT2Config(
        vocab_size=shape.vocab,
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = GPT2LMHeadModel(config).to(device, torch.bfloat16).eval()
    prompt = torch.arange(lengths.prompt, device=device)[None]
    cache = {"cache_implementation": "static"} if compiled else {}

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        ids = model.generate(prompt, max_new_tokens=tokens, do_sample=False, **cache)[0].tolist()
        assert len(ids) == lengths.prompt + tokens
        return time.perf_counter() - start

    whole = min(seconds(lengths.tokens) for _ in range(4))
    first = min(seconds(1) for _ in range(4))
    return {"tokens_per_s": (lengths.tokens - 1) / (whole - first)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="train on these u16 ids; without it, decode")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    args = parser.parse_args()
    shape = REHEARSAL_TRAIN if args.rehearse else GPU_TRAIN
    lengths = REHEARSAL_DECODE if args.rehearse else GPU_DECODE
    device = "cpu" if args.rehearse else "cuda"
    if args.data:
        print(json.dumps(time_training(shape, args.data, args.compile, device)))
    else:
        print(json.dumps(time_decoding(shape, lengths, args.compile, device)))


if __name__ == "__main__":
    main()
