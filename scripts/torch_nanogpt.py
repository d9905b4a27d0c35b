"""PyTorch's side of time_to_loss.py: nanoGPT's CPU recipe, as configs/shakespeare-char.json has it.

It prints one JSON object: `parameters`, `train_s` for the steps alone, and `val_loss` over the whole
validation split.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common import positive

WIDTH = 128
LAYERS = 4
HEADS = 4
BATCH = 12
SEQUENCE = 64
STEPS = 2_000
WARM_UP = 100
PEAK_LR = 1e-3
FINAL_LR = 1e-4
TRAIN_SHARE = 0.9


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * HEADS, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.split(HEADS, dim=2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    """Maps windows of ids to the mean loss of predicting each one but the first."""

    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, WIDTH)
        self.positions = nn.Embedding(SEQUENCE, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if residual else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight[: windows.shape[1] - 1]
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int) -> float:
    if step < WARM_UP:
        return PEAK_LR * step / WARM_UP
    progress = (step - WARM_UP) / (STEPS - WARM_UP)
    return FINAL_LR + (PEAK_LR - FINAL_LR) * (1 + math.cos(math.pi * progress)) / 2


def train(model: Model, ids: Tensor) -> None:
    windows = ids.unfold(0, SEQUENCE + 1, 1)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def validate(model: Model, ids: Tensor) -> float:
    """Predicts every token but the first exactly once, as `mila eval` does."""
    whole = ids.unfold(0, SEQUENCE + 1, SEQUENCE)
    batches = [*whole.split(64), ids[None, len(whole) * SEQUENCE :]]
    with torch.no_grad():
        total = sum(model(batch).item() * batch[:, 1:].numel() for batch in batches if batch.shape[1] > 1)
    return float(total / (len(ids) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(1337)

    text = args.data.read_bytes().decode()
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([numbers[character] for character in text])
    cut = int(TRAIN_SHARE * len(text))
    model = Model(len(numbers))
    start = time.perf_counter()
    train(model, ids[:cut])
    train_s = time.perf_counter() - start
    parameters = sum(p.numel() for p in model.parameters())
    print(json.dumps({"parameters": parameters, "train_s": train_s, "val_loss": validate(model, ids[cut:])}))


if __name__ == "__main__":
    main()
