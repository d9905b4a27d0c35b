"""The training workloads that mila and PyTorch are timed on. Each mirrors configs/bench/NAME.json."""

from dataclasses import dataclass, replace
from typing import Literal

WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Workload:
    """A model with a tied head, and how long to train it.

    The `gpt2` style is learned positions, LayerNorm, biases and tanh GELU.
    The `llama` style is RoPE, RMSNorm and SwiGLU, without biases.
    """

    style: Literal["gpt2", "llama"]
    vocab: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    batch: int
    sequence: int
    parameters: int
    timed_steps: int
    experts: int = 0

    @property
    def steps(self) -> int:
        return WARM_UP_STEPS + self.timed_steps

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.sequence


WORKLOADS = {
    "char": Workload(
        "gpt2", vocab=65, context=64, width=128, layers=4, heads=4, kv_heads=4, hidden=512,
        batch=12, sequence=64, parameters=809_856, timed_steps=100,
    ),
    "llama": Workload(
        "llama", vocab=8_192, context=512, width=384, layers=6, heads=6, kv_heads=2, hidden=1_024,
        batch=4, sequence=512, parameters=12_587_904, timed_steps=8,
    ),
    "moe": Workload(
        "llama", vocab=8_192, context=256, width=256, layers=4, heads=4, kv_heads=4, hidden=256,
        batch=8, sequence=256, parameters=15_747_328, timed_steps=12, experts=16,
    ),
    "gpt2": Workload(
        "gpt2", vocab=50_257, context=1_024, width=768, layers=12, heads=12, kv_heads=12, hidden=3_072,
        batch=4, sequence=256, parameters=124_439_808, timed_steps=4,
    ),
}  # fmt: skip

# The step of configs/smollm2-lora.json that bench_lora.py times.
LORA_BATCH = 2
LORA_SEQUENCE = 256
LORA_TIMED_STEPS = 8


@dataclass(frozen=True)
class Decoding:
    """One sequence: the tokens of its prompt, the new ones, and a longer prompt for mila alone."""

    prompt: int
    tokens: int
    long_prompt: int


# What gpu_check.py times, and the tiny versions that a rehearsal uses.
GPU_TRAIN = replace(WORKLOADS["gpt2"], batch=32, sequence=1_024, timed_steps=20)
GPU_LLAMA = Workload(
    "llama", vocab=128_256, context=16_384, width=2_048, layers=16, heads=32, kv_heads=8, hidden=8_192,
    batch=1, sequence=1, parameters=1_235_814_400, timed_steps=0,
)  # fmt: skip
GPU_DECODE = Decoding(prompt=32, tokens=256, long_prompt=8_192)
REHEARSAL_TRAIN = replace(
    GPU_TRAIN, vocab=101, context=32, width=64, layers=1, heads=1, kv_heads=1, hidden=128,
    batch=2, sequence=16, parameters=42_112, timed_steps=2,
)  # fmt: skip
REHEARSAL_LLAMA = replace(
    GPU_LLAMA, vocab=101, context=64, width=64, layers=1, heads=2, kv_heads=1, hidden=128, parameters=43_520
)
REHEARSAL_DECODE = Decoding(prompt=4, tokens=24, long_prompt=40)
