"""Times training in mila and in PyTorch at its best on this CPU, and prints a Markdown table.

PyTorch runs eager and compiled: in f32 with its own BLAS and with OpenBLAS, and under bf16 autocast if the
processor has bf16. With MILA_ISA=avx2 it is held to AVX2 as well.

The sides take turns, each run in a process of its own. A step is forward, backward, clipping and AdamW.
A rate comes from the median step of all rounds, leaving out each run's warm-up steps.
"""

import math
import statistics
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
    write_random_ids,
)
from peers import Torch, take_turns, torch_settings
from workloads import WARM_UP_STEPS, WORKLOADS, Workload

DATA_TOKENS = 200_000
HEADER = """\
| Workload | Side | Rounds | Tokens/s | Over the best peer | Of the f32 ceiling | Peak MB |
|---|---|--:|--:|--:|--:|--:|"""


@dataclass(frozen=True)
class Run:
    step_s: list[float]
    peak_bytes: int
    ceiling_share: float | None = None


def expect_workload(workload: Workload, side: str, parameters: int, steps: int) -> None:
    found = (parameters, steps)
    expected = (workload.parameters, workload.timed_steps)
    require(found == expected, f"{side}: parameters and steps are {found}, not {expected}")


def train_mila(mila: Mila, name: str, precision: str, threads: int) -> Run:
    workload = WORKLOADS[name]
    finished = mila(
        *("bench", "train", ROOT / f"configs/bench/{name}.json", "--set", f"train.precision={precision}"),
        *("--steps", workload.timed_steps, "--threads", threads, "--device", "cpu"),
    )
    speed = finished.json()
    require(
        speed["step_tokens"] == workload.tokens_per_step,
        f"configs/bench/{name}.json does not train on {workload.tokens_per_step} tokens a step",
    )
    expect_workload(workload, "mila", speed["parameters"], len(speed["step_s"]))
    return Run(speed["step_s"], finished.peak_bytes, speed["ceiling_share"] if precision == "f32" else None)


def train_torch(torch: Torch, name: str, threads: int) -> Run:
    workload = WORKLOADS[name]
    with TemporaryDirectory() as folder:
        data = Path(folder, "ids.bin")
        write_random_ids(data, workload.vocab, DATA_TOKENS)
        finished = torch("torch_peer.py", name, "--data", data, "--threads", threads)
    result = finished.json()
    require(all(map(math.isfinite, result["loss"])), f"{name} diverged in PyTorch")
    step_s = [end - start for start, end in pairwise([0.0, *result["elapsed_s"]])][WARM_UP_STEPS:]
    expect_workload(workload, "PyTorch", result["parameters"], len(step_s))
    return Run(step_s, finished.peak_bytes)


def rows(name: str, mila: Mila, threads: int, rounds: int) -> list[str]:
    def rate(runs: list[Run]) -> float:
        return WORKLOADS[name].tokens_per_step / statistics.median(s for run in runs for s in run.step_s)

    ours: dict[str, Callable[[], Run]] = {
        f"mila, {precision}": partial(train_mila, mila, name, precision, threads)
        for precision in ["f32", "auto"]
    }
    peers: dict[str, Callable[[], Run]] = {
        f"PyTorch, {torch.name}": partial(train_torch, torch, name, threads) for torch in torch_settings()
    }
    results = take_turns(ours, peers, rate, rounds)
    best = max(rate(results[side]) for side in peers)
    lines = []
    for side, runs in results.items():
        shares = [run.ceiling_share for run in runs if run.ceiling_share is not None]
        share = f"{statistics.median(shares):.0%}" if shares else ""
        peak = max(run.peak_bytes for run in runs) / 1e6
        lines.append(
            f"| {name} | {side} | {len(runs)} | {rate(runs):,.0f} | {rate(runs) / best:.2f} "
            f"| {share} | {peak:,.0f} |"
        )
    return lines


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload named {unknown[0]}; choose from {', '.join(WORKLOADS)}")

    print(f"{cpu_name()}; threads: {args.threads}\n\n{HEADER}")
    with exit_on_failure():
        for name in args.workloads or WORKLOADS:
            print("\n".join(rows(name, args.mila, args.threads, args.rounds)), flush=True)


if __name__ == "__main__":
    main()
