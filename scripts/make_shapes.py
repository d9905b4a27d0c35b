"""Writes models with random weights in the shapes of published ones, for bench_decode.py and bench_lora.py.

OUT/NAME is a folder for transformers, in bf16. OUT/NAME/llama/Q8_0.gguf is from llama.cpp's converter.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llama_converter import convert_without_tokenizer, use_checkout

SHAPES: dict[str, dict[str, Any]] = {
    "gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, help="a checkout of llama.cpp")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    use_checkout(args.source)
    torch.manual_seed(0)
    for name, settings in SHAPES.items():
        folder = args.out / name
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).to(torch.bfloat16)
        model.save_pretrained(folder)
        (folder / "llama").mkdir(exist_ok=True)
        convert_without_tokenizer(folder, folder / "llama/Q8_0.gguf", "MOSTLY_Q8_0")
        print(f"{name}: {model.num_parameters():,} parameters")


if __name__ == "__main__":
    main()
