"""Writes tests/fixtures/hf: a tiny random model of each family, and what transformers computes with it.

Beside config.json and model.safetensors, expected.safetensors holds:

  ids          I32 [2, 33]         inputs are ids[:, :-1] and targets ids[:, 1:]
  logits       F32 [2, 32, vocab]
  loss         F32 [1]             mean cross-entropy
  grad.NAME    F32                 for every tensor in model.safetensors, in its layout
  step_losses  F32 [5]             the loss on `ids` before each of five AdamW updates

AdamW has lr 1e-2, betas 0.9 and 0.99, eps 1e-8, and decay 0.1 on all but vectors. Nothing is clipped.
The model runs in f64, except where transformers insists on f32: RMSNorm, RoPE's angles, routing and
the delta rule.
"""

import argparse
import copy
import itertools
import math
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, logging

from common import ROOT, require

BATCH = 2
SEQUENCE = 32
VOCAB = 37
STEPS = 5
# The least gap in router logits between the last expert chosen and the first one left out, at any step.
ROUTING_MARGIN = 5e-3
# How far transformers' own f32 results may be from the fixture, so that tests can ask for 1e-4.
F32_TOLERANCE = 2e-5

LLAMA_LIKE: dict[str, Any] = {
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 29,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}

FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {
        "n_layer": 2,
        "n_head": 6,
        "n_embd": 24,
        "n_inner": 41,
        "n_positions": 43,
        "layer_norm_epsilon": 1e-3,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "llama": {
        **LLAMA_LIKE,
        "hidden_size": 18,  # This family requires a multiple of the head count.
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        # The ranges meet at wavelengths of 8 and 32: 6.3 is kept, 19.9 blended, and 63 and 199 stretched.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 4.0,
            "low_freq_factor": 0.75,
            "high_freq_factor": 3.0,
            "original_max_position_embeddings": 24,
        },
    },
    "mistral": {
        **LLAMA_LIKE,
        "hidden_size": 19,
        "head_dim": 6,
        "sliding_window": 7,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.5},
    },
    "qwen2": {
        **LLAMA_LIKE,
        "hidden_size": 25,  # Without `head_dim`, heads have 25 // 6 = 4 values.
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {**LLAMA_LIKE, "hidden_size": 21, "head_dim": 10},
    "mixtral": {
        **LLAMA_LIKE,
        "hidden_size": 19,
        "head_dim": 6,
        "intermediate_size": 11,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.0,
    },
    "granitemoe": {
        **LLAMA_LIKE,
        "hidden_size": 24,
        "intermediate_size": 7,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "router_aux_loss_coef": 0.0,
        "tie_word_embeddings": True,
        "embedding_multiplier": 2.5,
        "attention_multiplier": 0.7,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "smollm3": {
        **LLAMA_LIKE,
        "hidden_size": 19,
        "head_dim": 6,
        "num_hidden_layers": 3,
        "pad_token_id": None,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
        "mlp_bias": True,
    },
    "granite": {
        **LLAMA_LIKE,
        "hidden_size": 24,
        "attention_bias": True,
        "embedding_multiplier": 2.5,
        "attention_multiplier": 0.7,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "qwen3_moe": {
        **LLAMA_LIKE,
        "hidden_size": 19,
        "head_dim": 6,
        "moe_intermediate_size": 7,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "mlp_only_layers": [0],
        "router_aux_loss_coef": 0.0,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    "olmo2": {**LLAMA_LIKE, "hidden_size": 24},
    "phi3": {
        **LLAMA_LIKE,
        "hidden_size": 30,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "pad_token_id": 3,
        "original_max_position_embeddings": 40,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.6,
            "short_factor": [1.0, 1.5, 2.25],
            "long_factor": [2.0, 5.0, 9.0],
        },
    },
    "gpt_neox": {
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "hidden_size": 27,
        "intermediate_size": 29,
        "max_position_embeddings": 64,
        "layer_norm_eps": 1e-3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 4 / 9},
    },
    "gemma3_text": {
        **LLAMA_LIKE,
        "hidden_size": 18,
        "head_dim": 8,
        "query_pre_attn_scalar": 5,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
        },
    },
    "lfm2": {
        **{key: value for key, value in LLAMA_LIKE.items() if key != "rms_norm_eps"},
        "hidden_size": 24,
        "norm_eps": 1e-3,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"],
        "conv_bias": True,
    },
    "qwen3_5_text": {
        **LLAMA_LIKE,
        "hidden_size": 19,
        "num_attention_heads": 4,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
        "partial_rotary_factor": 0.75,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.75,
            "mrope_section": [1, 1, 1],
        },
    },
}

# These hold a norm's gain less 1, but for the norm within Gated DeltaNet.
GAINS_LESS_ONE = {"gemma3_text", "qwen3_5_text"}


def random_model(family: str, rng: random.Random, changes: dict[str, Any]) -> PreTrainedModel:
    """A model whose attention and routing are sharp. Python's generator is the same on every platform."""
    settings = copy.deepcopy(FAMILIES[family] | changes)
    config = AutoConfig.for_model(family, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in sorted(model.named_parameters()):
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        reach = 0.5 if parameter.dim() == 1 or is_router(name) else 2 / math.sqrt(config.hidden_size)
        values = [float(is_gain) + rng.uniform(-reach, reach) for _ in range(parameter.numel())]
        if is_gain and family in GAINS_LESS_ONE and "linear_attn" not in name:
            # On this grid, f32 adds 1 exactly.
            values = [round((value - 1) * 4096) / 4096 for value in values]
        parameter.data = torch.tensor(values).view_as(parameter)
    return model


def is_router(name: str) -> bool:
    return name.removesuffix(".weight").endswith((".gate", ".router"))


def watch_routing(model: PreTrainedModel) -> list[float]:
    """A list that grows by the narrowest top-k gap of each call to a router."""
    gaps: list[float] = []

    def record(router: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        ranked = F.linear(inputs[0], router.weight).sort(descending=True).values
        gaps.append((ranked[:, router.top_k - 1] - ranked[:, router.top_k]).min().item())

    for name, module in model.named_modules():
        if is_router(name):
            module.register_forward_pre_hook(record)
    return gaps


def saved_gradients(model: PreTrainedModel) -> dict[str, Tensor]:
    """The gradients in the checkpoint's names and layouts, which for experts are not those in memory."""
    clone = copy.deepcopy(model)
    for target, parameter in zip(clone.parameters(), model.parameters(), strict=True):
        target.data = parameter.grad.clone()
    with TemporaryDirectory() as folder:
        clone.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
        return {f"grad.{name}": gradient.clone() for name, gradient in saved.items()}


def compute(folder: Path, ids: Tensor, dtype: torch.dtype) -> tuple[dict[str, Tensor], float]:
    """The results of the model saved in `folder`, and its narrowest routing gap."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    gaps = watch_routing(model)
    groups = [{"params": [p], "weight_decay": 0.1 if p.dim() > 1 else 0.0} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.99), eps=1e-8)
    results = {}
    losses = []
    for step in range(STEPS):
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        if step == 0:
            results = {"logits": logits, "loss": loss[None], **saved_gradients(model)}
        losses.append(loss)
        optimizer.step()
        optimizer.zero_grad()
    results["step_losses"] = torch.stack(losses)
    return {name: tensor.detach().float() for name, tensor in results.items()}, min(gaps, default=math.inf)


def write_fixture(family: str, folder: Path) -> None:
    """Uses the first seed with which routing stays clear of ties and every tensor gets a gradient."""
    for seed in itertools.count():
        rng = random.Random(f"{family} {seed}")
        random_model(family, rng, {}).save_pretrained(folder)
        ids = torch.tensor(rng.choices(range(VOCAB), k=BATCH * (SEQUENCE + 1))).view(BATCH, -1)
        expected, gap = compute(folder, ids, torch.float64)
        if gap >= ROUTING_MARGIN and all(tensor.any() for tensor in expected.values()):
            break
    single, _ = compute(folder, ids, torch.float32)
    error = max((single[name] - expected[name]).abs().max().item() for name in expected)
    require(error <= F32_TOLERANCE, f"{family} is badly conditioned: f32 is off by {error:.1e}")
    save_file({"ids": ids.int(), **expected}, folder / "expected.safetensors")
    (folder / "generation_config.json").unlink()
    print(f"{family}: seed {seed}, loss {expected['loss'].item():.4f}, f32 within {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "tests/fixtures/hf")
    parser.add_argument("--family", choices=list(FAMILIES), help="write only this one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    for family in [args.family] if args.family else FAMILIES:
        write_fixture(family, args.out / family)


if __name__ == "__main__":
    main()
