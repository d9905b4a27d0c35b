"""Times five elementwise steps on lazy tensors and in PyTorch on this CPU, and prints a Markdown table.

The chain is tanh(max(1.5 x + 0.25, 0)) * x. The sides take turns, each run in a process of its own, and
must agree on the result's mean. A time is the median of all rounds, leaving out each run's first repeat.
Build mila's side with `cargo build --release --example lazy_chain`.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from common import ROOT, available_cores, cpu_name, exit_on_failure, positive, require, run

REPEATS = 5


def time_torch(elements: int, threads: int, in_place: bool) -> dict[str, Any]:
    import torch

    torch.set_num_threads(threads)
    x = (torch.arange(elements, dtype=torch.int32) % 1024) / 256.0 - 2.0

    def chain() -> Any:
        if in_place:
            return (x * 1.5).add_(0.25).relu_().tanh_().mul_(x)
        return (x * 1.5 + 0.25).relu().tanh() * x

    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        chain()
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds, "mean": chain().mean(dtype=torch.float64).item()}


def compare(example: Path, elements: int, threads: int, rounds: int) -> None:
    require(example.is_file(), f"no program at {example}; run `cargo build --release --example lazy_chain`")
    peer = (sys.executable, __file__, "--elements", elements, "--threads", threads, "--peer")
    sides = {
        "mila": (example, elements, REPEATS, threads),
        "PyTorch eager": (*peer, "eager"),
        "PyTorch eager, rewritten in place": (*peer, "in-place"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    means = []
    for _ in range(rounds):
        for name, command in sides.items():
            result = run(*command).json()
            seconds[name] += result["seconds"][1:]
            means.append(result["mean"])
    require(max(means) - min(means) <= 1e-6, f"the sides disagree on the mean: {means}")
    print(f"{elements:,} floats on {threads} threads of {cpu_name()}\n")
    print("| Side | Median, ms | Range, ms | Times mila's |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}"
        print(
            f"| {name} | {1e3 * median:.0f} | {spread} | {median / statistics.median(seconds['mila']):.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--example", type=Path, default=ROOT / "target/release/examples/lazy_chain")
    parser.add_argument("--elements", type=positive, default=64_000_000)
    parser.add_argument("--threads", type=positive, default=available_cores())
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--peer", choices=["eager", "in-place"], help="run only this side, and print JSON")
    given = parser.parse_args()
    if given.peer:
        print(json.dumps(time_torch(given.elements, given.threads, given.peer == "in-place")))
        return
    with exit_on_failure():
        compare(given.example, given.elements, given.threads, given.rounds)


if __name__ == "__main__":
    main()
