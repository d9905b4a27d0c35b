"""Times training in mila and in PyTorch on this CPU, and prints a Markdown table.

The sides take turns, each run in a process of its own. A step is forward, backward, clipping and AdamW.
A rate comes from the median step of all rounds, leaving out each run's warm-up steps.
"""

import json
import math
import os
import platform
import random
import re
import statistics
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from common import ROOT, CheckError, Mila, argument_parser, positive, require, run
from workloads import WARM_UP_STEPS, WORKLOADS, Workload

DATA_TOKENS = 200_000


@dataclass(frozen=True)
class Run:
    parameters: int
    loss: list[float]
    elapsed_s: list[float]
    peak_bytes: int

    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise([0.0, *self.elapsed_s])][WARM_UP_STEPS:]


Side = Callable[[str, Path, int], Run]


def train_mila(mila: Mila, name: str, data: Path, threads: int) -> Run:
    workload = WORKLOADS[name]
    with TemporaryDirectory() as folder:
        out = Path(folder, "run")
        finished = mila(
            *("train", ROOT / f"configs/bench/{name}.json", "--data", data, "--out", out),
            *("--threads", threads, "--device", "cpu"),
            *("--set", f"train.steps={workload.steps}", "--set", "data.validation=0"),
        )
        train = json.loads((out / "config.json").read_text())["train"]
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    require(
        (train["batch"] * train["accumulate"], train["sequence"]) == (workload.batch, workload.sequence),
        f"configs/bench/{name}.json does not train on {workload.batch} x {workload.sequence} tokens a step",
    )
    losses, elapsed = [step["loss"] for step in steps], [step["elapsed_s"] for step in steps]
    return Run(finished.json()["parameters"], losses, elapsed, finished.peak_bytes)


def train_torch(name: str, data: Path, threads: int, *, compiled: bool) -> Run:
    flags = ["--compile"] if compiled else []
    peer = ROOT / "scripts/torch_peer.py"
    finished = run(sys.executable, peer, name, "--data", data, "--threads", threads, *flags)
    return Run(**finished.json(), peak_bytes=finished.peak_bytes)


def validate(result: Run, workload: Workload, label: str) -> None:
    require(
        result.parameters == workload.parameters,
        f"{label} has {result.parameters:,} parameters, not {workload.parameters:,}",
    )
    require(len(result.loss) == workload.steps, f"{label} ran {len(result.loss)} of {workload.steps} steps")
    require(all(map(math.isfinite, result.loss)), f"{label} diverged")


def measure(name: str, sides: dict[str, Side], threads: int, rounds: int) -> dict[str, list[Run]]:
    workload = WORKLOADS[name]
    ids = random.Random(0).choices(range(workload.vocab), k=DATA_TOKENS)
    runs: dict[str, list[Run]] = {side: [] for side in sides}
    with TemporaryDirectory() as folder:
        data = Path(folder, "ids.bin")
        data.write_bytes(struct.pack(f"<{len(ids)}H", *ids))
        for index in range(rounds):
            for side, train in sides.items():
                print(f"{name}, round {index + 1} of {rounds}: {side}", file=sys.stderr)
                runs[side].append(train(name, data, threads))
                validate(runs[side][-1], workload, f"{name} in {side}")
    return runs


def tokens_per_second(workload: Workload, runs: list[Run]) -> float:
    return workload.tokens_per_step / statistics.median(s for result in runs for s in result.step_seconds())


def peak_megabytes(runs: list[Run]) -> float:
    return max(result.peak_bytes for result in runs) / 1e6


def table(results: dict[str, dict[str, list[Run]]]) -> str:
    lines = [
        "| Workload | Peer | mila, tokens/s | Peer, tokens/s | Ratio | mila, peak MB | Peer, peak MB |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, runs in results.items():
        rate = {side: tokens_per_second(WORKLOADS[name], runs[side]) for side in runs}
        lines += [
            f"| {name} | {peer} | {rate['mila']:,.0f} | {rate[peer]:,.0f} | {rate['mila'] / rate[peer]:.2f} "
            f"| {peak_megabytes(runs['mila']):,.0f} | {peak_megabytes(runs[peer]):,.0f} |"
            for peer in runs
            if peer != "mila"
        ]
    return "\n".join(lines)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return run("sysctl", "-n", "machdep.cpu.brand_string").stdout.strip()
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload named {unknown[0]}; choose from {', '.join(WORKLOADS)}")

    sides: dict[str, Side] = {
        "mila": partial(train_mila, args.mila),
        "PyTorch eager": partial(train_torch, compiled=False),
    }
    if args.compile:
        sides["torch.compile"] = partial(train_torch, compiled=True)
    try:
        results = {
            name: measure(name, sides, args.threads, args.rounds) for name in args.workloads or WORKLOADS
        }
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}\n\n{table(results)}")


if __name__ == "__main__":
    main()
