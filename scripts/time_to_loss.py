"""Times `shakespeare-fast` beside nanoGPT's CPU recipe in PyTorch, and prints a Markdown table.

mila's time is its whole process: starting, tokenizing, training, validating and saving. PyTorch's is its
2,000 steps alone. It ends with status 1 if mila misses the loss or the ratio.
"""

import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from common import ROOT, Mila, argument_parser, available_cores, exit_on_failure, positive, require, run

SEEDS = [1, 2, 3]
MAX_LOSS = 1.88
MIN_RATIO = 30


@dataclass(frozen=True)
class Run:
    name: str
    parameters: int
    loss: float
    seconds: float

    def row(self) -> str:
        return f"| {self.name} | {self.parameters:,} | {self.loss:.4f} | {self.seconds:.2f} |"


def train_mila(mila: Mila, data: Path, threads: int, seed: int) -> Run:
    with TemporaryDirectory() as folder:
        finished = mila(
            *("train", ROOT / "configs/shakespeare-fast.json", "--data", data, "--out", Path(folder, "run")),
            *("--threads", threads, "--device", "cpu", "--set", f"train.seed={seed}"),
        )
    result = finished.json()
    return Run(f"mila, seed {seed}", result["parameters"], result["val_loss"], finished.seconds)


def train_torch(data: Path, threads: int) -> Run:
    print("nanoGPT's recipe, which takes minutes", file=sys.stderr)
    result = run(
        sys.executable, ROOT / "scripts/torch_nanogpt.py", "--data", data, "--threads", threads
    ).json()
    return Run("nanoGPT's recipe in PyTorch", result["parameters"], result["val_loss"], result["train_s"])


def compare(mila: Mila, data: Path, threads: int) -> None:
    # Ours run on both sides of the peer, so that a machine which speeds up or slows down favours neither.
    ours = [train_mila(mila, data, threads, seed) for seed in SEEDS[:2]]
    peer = train_torch(data, threads)
    ours += [train_mila(mila, data, threads, seed) for seed in SEEDS[2:]]
    loss = statistics.mean(one.loss for one in ours)
    seconds = statistics.mean(one.seconds for one in ours)
    print(f"threads: {threads}\n\n| Run | Parameters | Validation loss | Seconds |\n|---|--:|--:|--:|")
    for one in [peer, *ours, Run("mila, mean", ours[0].parameters, loss, seconds)]:
        print(one.row())
    print(f"\nmila is done {peer.seconds / seconds:.1f} times sooner")
    require(loss <= MAX_LOSS, f"the mean loss is above {MAX_LOSS}")
    require(peer.seconds >= MIN_RATIO * seconds, f"the ratio is below {MIN_RATIO}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "data", type=Path, help="Tiny Shakespeare, whose URL is in configs/shakespeare-fast.json"
    )
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    args = parser.parse_args()
    with exit_on_failure():
        compare(args.mila, args.data, args.threads)


if __name__ == "__main__":
    main()
