"""Times training in mila and in PyTorch on this CPU, and prints a Markdown table.

The sides take turns, each run in a process of its own. A step is forward, backward, clipping and AdamW.
A rate comes from the median step of all rounds, leaving out each run's warm-up steps.
"""

import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from common import (
    ROOT,
    Mila,
    argument_parser,
    available_cores,
    cpu_name,
    exit_on_failure,
    positive,
    require,
    run,
    write_random_ids,
)
from workloads import WARM_UP_STEPS, WORKLOADS, Workload

DATA_TOKENS = 200_000
OURS = "mila"
PEERS = ["eager", "compile", "int", "one-thread"]


@dataclass(frozen=True)
class Run:
    parameters: int
    step_s: list[float]
    peak_bytes: int


Side = Callable[[], Run]


def train_mila(mila: Mila, recipe: str, workload: Workload, threads: int) -> Run:
    finished = mila(
        *("bench", "train", ROOT / f"configs/bench/{recipe}.json", "--steps", workload.timed_steps),
        *("--threads", threads, "--device", "cpu"),
    )
    speed = finished.json()
    require(
        speed["step_tokens"] == workload.tokens_per_step,
        f"configs/bench/{recipe}.json does not train on {workload.tokens_per_step} tokens a step",
    )
    return Run(speed["parameters"], speed["step_s"], finished.peak_bytes)


def train_torch(name: str, threads: int, blas: Path | None, *flags: str) -> Run:
    with TemporaryDirectory() as folder:
        data = Path(folder, "ids.bin")
        write_random_ids(data, WORKLOADS[name].vocab, DATA_TOKENS)
        peer = ROOT / "scripts/torch_peer.py"
        preload = ["env", f"LD_PRELOAD={blas}"] if blas else []
        finished = run(*preload, sys.executable, peer, name, "--data", data, "--threads", threads, *flags)
    result = finished.json()
    require(all(map(math.isfinite, result["loss"])), f"{name} diverged in PyTorch")
    step_s = [end - start for start, end in pairwise([0.0, *result["elapsed_s"]])]
    return Run(result["parameters"], step_s[WARM_UP_STEPS:], finished.peak_bytes)


def sides_of(name: str, mila: Mila, threads: int, peers: list[str], blas: Path | None) -> dict[str, Side]:
    workload = WORKLOADS[name]
    sides: dict[str, Side] = {OURS: partial(train_mila, mila, name, workload, threads)}
    if "int" in peers and (ROOT / f"configs/bench/{name}-int.json").exists():
        sides["mila, integer math"] = partial(train_mila, mila, f"{name}-int", workload, threads)
    for library in dict.fromkeys([None, blas]):
        using = f", {library.name}" if library else ""
        if "eager" in peers:
            sides[f"PyTorch eager{using}"] = partial(train_torch, name, threads, library)
        if "compile" in peers:
            sides[f"torch.compile{using}"] = partial(train_torch, name, threads, library, "--compile")
    if "one-thread" in peers:
        sides["mila, one thread"] = partial(train_mila, mila, name, workload, 1)
    return sides


def measure(name: str, sides: dict[str, Side], rounds: int) -> dict[str, list[Run]]:
    workload = WORKLOADS[name]
    runs: dict[str, list[Run]] = {side: [] for side in sides}
    for index in range(rounds):
        for side, train in sides.items():
            result = train()
            found = (result.parameters, len(result.step_s))
            expected = (workload.parameters, workload.timed_steps)
            require(found == expected, f"{name} in {side}: parameters and steps are {found}, not {expected}")
            rate = tokens_per_second(workload, [result])
            print(f"{name}, round {index + 1} of {rounds}, {side}: {rate:,.0f} tokens/s", file=sys.stderr)
            runs[side].append(result)
    return runs


def tokens_per_second(workload: Workload, runs: list[Run]) -> float:
    return workload.tokens_per_step / statistics.median(s for result in runs for s in result.step_s)


def table(results: dict[str, dict[str, list[Run]]]) -> str:
    lines = [
        "| Workload | Side | Tokens/s | mila's over it | Peak MB | mila's over it |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, runs in results.items():
        rate = {side: tokens_per_second(WORKLOADS[name], runs[side]) for side in runs}
        peak = {side: max(result.peak_bytes for result in runs[side]) / 1e6 for side in runs}
        lines += [
            f"| {name} | {side} | {rate[side]:,.0f} | {rate[OURS] / rate[side]:.2f} "
            f"| {peak[side]:,.0f} | {peak[OURS] / peak[side]:.2f} |"
            for side in runs
        ]
    return "\n".join(lines)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    parser.add_argument(
        "--against", nargs="+", choices=PEERS, default=PEERS[:3], help="default: eager compile int"
    )
    parser.add_argument("--blas", type=Path, metavar="LIBRARY", help="also run PyTorch with this preloaded")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload named {unknown[0]}; choose from {', '.join(WORKLOADS)}")

    with exit_on_failure():
        results = {
            name: measure(name, sides_of(name, args.mila, args.threads, args.against, args.blas), args.rounds)
            for name in args.workloads or WORKLOADS
        }
    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}\n\n{table(results)}")


if __name__ == "__main__":
    main()
