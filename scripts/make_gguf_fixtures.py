"""Writes tests/fixtures/gguf with llama.cpp's converter and the `gguf` package.

FAMILY.gguf         a tiny random model that llama.cpp can run, as its converter writes it, with no tokenizer
logits.safetensors  transformers' logits for each, [32, vocab], on the first ids of tests/fixtures/hf/gpt2
blocks.gguf         a Llama whose matrices are random blocks of every quantized type that mila reads
values.gguf         the same in F32, as the `gguf` package dequantizes it
"""

import argparse
import importlib
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import logging

from common import ROOT
from llama_converter import convert_without_tokenizer, use_checkout
from make_fixtures import SEQUENCE, random_model

# How each model differs from that of tests/fixtures/hf, which has settings that llama.cpp lacks.
CHANGES: dict[str, dict[str, Any]] = {
    "llama": {
        "head_dim": 16,
        "num_attention_heads": 2,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "max_position_embeddings": 16384,
    },
    "smollm3": {
        "num_hidden_layers": 4,
        "intermediate_size": 7,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "mlp_bias": False,
    },
    "granite": {},
    "qwen3_moe": {
        "intermediate_size": 7,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "use_sliding_window": False,
    },
    "olmo2": {},
    "phi3": {"original_max_position_embeddings": 256, "max_position_embeddings": 1024},
    # The converter writes no base frequency.
    "gpt_neox": {
        "hidden_size": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
    "gemma3_text": {
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 7,
        "query_pre_attn_scalar": 8,
        "layer_types": None,
    },
    "lfm2": {"conv_bias": False},
    "qwen3_5_text": {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "rms_norm_eps": 1e-6},
}
BLOCK_TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
]


def write_families(out: Path) -> None:
    ids = load_file(ROOT / "tests/fixtures/hf/gpt2/expected.safetensors")["ids"][:1, :SEQUENCE].long()
    logits = {}
    for family, changes in CHANGES.items():
        model = random_model(family, random.Random(f"gguf {family}"), changes).eval()
        model.set_experts_implementation("eager")
        with TemporaryDirectory() as folder, torch.no_grad():
            model.save_pretrained(folder)
            convert_without_tokenizer(Path(folder), out / f"{family}.gguf", "ALL_F32")
            logits[family] = model(ids, use_cache=False).logits[0]
    save_file(logits, out / "logits.safetensors")


def write_blocks(out: Path) -> None:
    """Neighbours in `BLOCK_TYPES` share a fused matrix, and the last layer has Q4_K_M's mix."""
    gguf = importlib.import_module("gguf")
    rng = np.random.default_rng(0)
    width = 256
    kinds = iter([*BLOCK_TYPES[:10], "Q4_K", "Q4_K", "Q6_K", *BLOCK_TYPES[10:]])
    writers = [gguf.GGUFWriter(out / name, "llama") for name in ("blocks.gguf", "values.gguf")]

    def add_blocks(name: str, rows: int, kind: str) -> None:
        number = gguf.GGMLQuantizationType[kind]
        size, unit_bytes = gguf.GGML_QUANT_SIZES[number]
        units: list[Any] = []
        # Random bytes are a unit of any type, but few have scales of a sensible size.
        while len(units) < rows * width // size:
            unit = rng.integers(0, 256, unit_bytes, dtype=np.uint8)
            with np.errstate(all="ignore"):
                values = gguf.dequantize(unit, number)
                if values.std() > 0.02 and np.abs(values).max() < 0.3:
                    units.append(unit)
        data = np.concatenate(units).reshape(rows, -1)
        writers[0].add_tensor(name, data, raw_dtype=number)
        writers[1].add_tensor(name, gguf.dequantize(data, number))

    def add_floats(name: str, *shape: int) -> None:
        values = rng.uniform(0.5, 1.0, shape) if len(shape) == 1 else rng.normal(0, 0.05, shape)
        for writer in writers:
            writer.add_tensor(name, values.astype(np.float16))

    add_blocks("token_embd.weight", 7, "Q6_K")
    add_floats("output_norm.weight", width)
    for layer in range(3):
        for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
            add_blocks(f"blk.{layer}.{name}.weight", 4, next(kinds))
        for name in ("attn_output", "ffn_down"):
            add_floats(f"blk.{layer}.{name}.weight", width, 4)
        for name in ("attn_norm", "ffn_norm"):
            add_floats(f"blk.{layer}.{name}.weight", width)
    sizes = {"block_count": 3, "context_length": 64, "embedding_length": width, "feed_forward_length": 4}
    for writer in writers:
        for key, size in (sizes | {"attention.head_count": 1, "attention.key_length": 4}).items():
            writer.add_uint32(f"llama.{key}", size)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, help="a checkout of llama.cpp")
    parser.add_argument("--out", type=Path, default=ROOT / "tests/fixtures/gguf")
    args = parser.parse_args()
    use_checkout(args.source)
    logging.disable_progress_bar()
    args.out.mkdir(exist_ok=True)
    write_families(args.out)
    write_blocks(args.out)


if __name__ == "__main__":
    main()
