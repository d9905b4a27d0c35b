"""Writes tests/fixtures/peft: adapters that PEFT wrote for the models of tests/fixtures/hf.

Beside PEFT's two files, each folder has expected.safetensors with `logits`, [32, vocab], which PEFT
computes after loading the adapter, on the first ids of tests/fixtures/hf/gpt2.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel, logging

from common import ROOT
from make_fixtures import SEQUENCE

FIXTURES = ROOT / "tests/fixtures"
GROWN_VOCAB = 40

# Each case's family and settings.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "some-of-fused": ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"}),
    "by-layer": (
        "qwen3",
        {
            "target_modules": ["q_proj", "k_proj", "down_proj", "lm_head"],
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 1, "down_proj": 3},
            "alpha_pattern": {r"^model\.layers\.0\..*": 7, "k_proj": 1},
        },
    ),
    "saved-embedding": ("qwen2", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}),
    "saved-norms": (
        "gemma3_text",
        {"target_modules": "all-linear", "modules_to_save": ["input_layernorm", "lm_head"]},
    ),
    "saved-part": (
        "smollm3",
        {"target_modules": ["q_proj"], "layers_to_transform": [2], "modules_to_save": ["k_proj"]},
    ),
    "grown": ("qwen2", {"target_modules": ["gate_proj"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "interleaved": ("gpt_neox", {"target_modules": "all-linear"}),
    "fused": ("phi3", {"target_modules": "all-linear"}),
    "short-conv": ("lfm2", {"target_modules": "all-linear"}),
    "delta-net": ("qwen3_5_text", {"target_modules": "all-linear"}),
}


def base_model(case: str) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "hf" / CASES[case][0])
    if case == "grown":
        model.resize_token_embeddings(GROWN_VOCAB, mean_resizing=False)
    return model


def write_case(case: str, folder: Path) -> None:
    family, settings = CASES[case]
    torch.manual_seed(0)
    model = get_peft_model(base_model(case), LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=True if case == "grown" else "auto")
    (folder / "README.md").unlink()

    ids = load_file(FIXTURES / "hf/gpt2/expected.safetensors")["ids"][:1, :SEQUENCE].long()
    with torch.no_grad():
        logits = PeftModel.from_pretrained(base_model(case), folder)(ids, use_cache=False).logits[0]
    save_file({"logits": logits}, folder / "expected.safetensors")

    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": f"hf/{family}"}
    # PEFT writes a set, in any order.
    config["target_modules"].sort()
    path.write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=FIXTURES / "peft")
    args = parser.parse_args()
    logging.disable_progress_bar()
    for case in CASES:
        write_case(case, args.out / case)


if __name__ == "__main__":
    main()
