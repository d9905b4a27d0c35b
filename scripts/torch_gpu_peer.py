"""PyTorch's side of gpu_check.py: trains GPT-2 or decodes a Llama, in bf16, and prints one JSON object."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from torch_peer import train
from workloads import (
    GPU_DECODE,
    GPU_LLAMA,
    GPU_TRAIN,
    REHEARSAL_DECODE,
    REHEARSAL_LLAMA,
    REHEARSAL_TRAIN,
    Decoding,
    Workload,
)


def time_training(shape: Workload, data: Path, compiled: bool, device: str) -> dict[str, object]:
    # PyTorch's GEMMs are much faster with a padded vocabulary, so it gets one, as it would from any user.
    padded = replace(shape, vocab=-(-shape.vocab // 64) * 64)
    return train(padded, data, compiled, device, mixed=True)


def save_llama(shape: Workload, folder: Path, device: str) -> dict[str, object]:
    """Writes a model with random weights."""
    config = LlamaConfig(
        vocab_size=shape.vocab,
        max_position_embeddings=shape.context,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    assert model.num_parameters() == shape.parameters
    model.save_pretrained(folder)
    return {"parameters": shape.parameters}


def time_decoding(folder: Path, lengths: Decoding, compiled: bool, device: str) -> dict[str, object]:
    """Greedy tokens a second after the first. Compiled, it uses a static cache and CUDA graphs."""
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device).eval()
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
    parser.add_argument("job", choices=["train", "save", "decode"])
    parser.add_argument("path", type=Path, help="the u16 ids to train on, or the Llama's folder")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    args = parser.parse_args()
    device = "cpu" if args.rehearse else "cuda"
    if args.job == "train":
        result = time_training(
            REHEARSAL_TRAIN if args.rehearse else GPU_TRAIN, args.path, args.compile, device
        )
    elif args.job == "save":
        result = save_llama(REHEARSAL_LLAMA if args.rehearse else GPU_LLAMA, args.path, device)
    else:
        result = time_decoding(
            args.path, REHEARSAL_DECODE if args.rehearse else GPU_DECODE, args.compile, device
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
