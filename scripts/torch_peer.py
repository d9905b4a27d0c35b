"""PyTorch's side of bench_train.py: trains one workload and prints one JSON object.

The object holds `parameters`, and for every step its `loss` and the cumulative `elapsed_s`.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common import positive
from workloads import WORKLOADS, Workload

TOP_K = 2
BALANCE_WEIGHT = 0.01
ROPE_THETA = 10_000.0


def norm(shape: Workload) -> nn.Module:
    return nn.LayerNorm(shape.width) if shape.style == "gpt2" else nn.RMSNorm(shape.width, eps=1e-5)


class Rope(nn.Module):
    """Rotates neighbouring pairs as complex numbers, which is one pass over the data in eager mode."""

    def __init__(self, head_size: int, sequence: int) -> None:
        super().__init__()
        frequencies = ROPE_THETA ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.outer(torch.arange(sequence), frequencies)[:, None]
        self.turns = nn.Buffer(torch.stack([angles.cos(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        pairs = x.unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # The compiler fuses real arithmetic only.
            (a, b) = pairs.unbind(-1)
            (cos, sin) = self.turns.unbind(-1)
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
        # There are no complex numbers of bf16.
        turned = torch.view_as_complex(pairs.float()) * torch.view_as_complex(self.turns)
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        bias = shape.style == "gpt2"
        self.head_size = shape.width // shape.heads
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.grouped = shape.kv_heads < shape.heads
        self.qkv = nn.Linear(shape.width, sum(self.heads) * self.head_size, bias=bias)
        self.rope = Rope(self.head_size, shape.sequence) if shape.style == "llama" else nn.Identity()
        self.out = nn.Linear(shape.width, shape.width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.heads, dim=2)
        q, k, v = (part.transpose(1, 2) for part in (self.rope(q), self.rope(k), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Moe(nn.Module):
    """Top-k routing with renormalised weights. Gives its output and its balance loss."""

    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.router = nn.Linear(shape.width, shape.experts, bias=False)
        self.experts = nn.ModuleList(SwiGlu(shape) for _ in range(shape.experts))

    @torch.compiler.disable  # The experts' shapes change at every step, which would recompile them.
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.router(x).softmax(-1)
        weights, chosen = probabilities.topk(TOP_K)
        weights = weights / weights.sum(-1, keepdim=True)
        load = F.one_hot(chosen, len(self.experts)).sum((1, 2))
        balance = len(self.experts) * (load / x.shape[1] * probabilities.mean(1)).sum(-1).mean()

        tokens = x.flatten(0, 1)
        by_expert = chosen.flatten().argsort(stable=True)
        rows = by_expert // TOP_K
        inputs = tokens.index_select(0, rows).split(load.sum(0).tolist())
        outputs = torch.cat([expert(part) for expert, part in zip(self.experts, inputs, strict=True)])
        weighted = outputs * weights.flatten()[by_expert, None]
        mixed = torch.zeros_like(tokens).index_add_(0, rows, weighted.to(tokens.dtype))
        return mixed.view_as(x), balance


def feed_forward(shape: Workload) -> nn.Module:
    if shape.experts:
        return Moe(shape)
    if shape.style == "llama":
        return SwiGlu(shape)
    return nn.Sequential(
        nn.Linear(shape.width, shape.hidden), nn.GELU("tanh"), nn.Linear(shape.hidden, shape.width)
    )


class Block(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.attention = nn.Sequential(norm(shape), Attention(shape))
        self.norm = norm(shape)
        self.mlp = feed_forward(shape)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        x = x + self.attention(x)
        update = self.mlp(self.norm(x))
        update, balance = update if isinstance(self.mlp, Moe) else (update, 0.0)
        return x + update, balance


class Model(nn.Module):
    """Maps windows of `sequence + 1` ids to the training loss."""

    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width) if shape.style == "gpt2" else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = norm(shape)
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1])
        if self.positions is not None:
            x = x + self.positions.weight[: x.shape[1]]
        balance = 0.0
        for block in self.blocks:
            x, block_balance = block(x)
            balance = balance + block_balance / len(self.blocks)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) + BALANCE_WEIGHT * balance


def train(
    shape: Workload, data: Path, compiled: bool, device: str = "cpu", mixed: bool = False
) -> dict[str, object]:
    torch.manual_seed(0)
    windows = torch.from_numpy(np.fromfile(data, "<u2").astype(np.int64)).unfold(0, shape.sequence + 1, 1)
    model = Model(shape).to(device)
    if compiled:
        model.compile()
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.99), fused=True)

    losses = []
    elapsed = []
    start = time.perf_counter()
    for _ in range(shape.steps):
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss = model(windows[torch.randint(len(windows), (shape.batch,))].to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        elapsed.append(time.perf_counter() - start)
    return {"parameters": sum(p.numel() for p in parameters), "loss": losses, "elapsed_s": elapsed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True, help="token ids, as little-endian u16")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--bf16", action="store_true", help="use bf16 autocast")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(json.dumps(train(WORKLOADS[args.workload], args.data, args.compile, mixed=args.bf16)))


if __name__ == "__main__":
    main()
