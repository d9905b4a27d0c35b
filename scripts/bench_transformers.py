"""Times greedy decoding in mila and in transformers on this CPU, in turns, and prints the median rates."""

import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common import argument_parser, available_cores, cpu_name, positive

PROMPT_TOKENS = 64
NEW_TOKENS = 32


def decode_rate(model: Any) -> float:
    ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    cache = None
    times = []
    with torch.inference_mode():
        for _ in range(1 + NEW_TOKENS):
            output = model(ids, past_key_values=cache, use_cache=True)
            ids = output.logits[:, -1:].argmax(-1)
            cache = output.past_key_values
            times.append(time.perf_counter())
    return NEW_TOKENS / (times[-1] - times[0])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("--weights", default="int8", help="mila's (default: int8)")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    peers = {
        f"transformers, {dtype}": AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for dtype in ["float32", "bfloat16"]
    }
    ours = f"mila, {args.weights}"
    rates: dict[str, list[float]] = {side: [] for side in [ours, *peers]}
    for _ in range(args.rounds):
        finished = args.mila(
            *("bench", "decode", args.model, "--weights", args.weights, "--threads", args.threads),
            *("--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--runs", 1, "--device", "cpu"),
        )
        rates[ours].append(finished.json()["decode_tokens_per_s"])
        for side, model in peers.items():
            rates[side].append(decode_rate(model))
    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}")
    for side, found in rates.items():
        rate = statistics.median(found)
        print(f"{side}: {rate:.1f} tokens/s; mila's over it {statistics.median(rates[ours]) / rate:.2f}")


if __name__ == "__main__":
    main()
