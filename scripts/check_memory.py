"""Checks that training's peak memory is linear in the sequence, and that `mila inspect` predicts it.

Each run is two steps of bench/llama on one sequence of random ids, and the checkpoint after them. It prints a
Markdown table, and ends with status 1 if a check fails.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from common import Mila, argument_parser, exit_on_failure, require, write_random_ids
from workloads import WORKLOADS

SEQUENCES = [512, 1_024, 2_560, 5_120]
MAX_ERROR = 0.10
# How far a peak may be from the line through the first and the last, as a share of the rise between them.
# Keeping one f32 for each pair of tokens would bend it further.
MAX_BEND = 0.02


def measure(mila: Mila, sequence: int, changes: list[str]) -> tuple[int, int]:
    """The predicted and the measured bytes."""
    own = [f"model.context={sequence}", f"train.sequence={sequence}", "train.batch=1", "train.steps=2"]
    arguments = ["bench/llama", "--device", "cpu", *(f"--set={change}" for change in own + changes)]
    with TemporaryDirectory() as folder:
        data = Path(folder, "ids.bin")
        write_random_ids(data, WORKLOADS["llama"].vocab, 4 * sequence)
        peak = mila("train", *arguments, "--data", data, "--out", Path(folder, "run")).peak_bytes
    return mila("inspect", *arguments).json()["train_bytes"], peak


def check(mila: Mila, changes: list[str]) -> None:
    results = {sequence: measure(mila, sequence, changes) for sequence in SEQUENCES}
    print("| Sequence | Predicted, MB | Peak, MB | Error |\n|--:|--:|--:|--:|")
    for sequence, (predicted, peak) in results.items():
        print(f"| {sequence:,} | {predicted / 1e6:,.0f} | {peak / 1e6:,.0f} | {predicted / peak - 1:+.1%} |")

    first = SEQUENCES[0]
    last = SEQUENCES[-1]
    base = results[first][1]
    rise = results[last][1] - results[first][1]
    for sequence, (predicted, peak) in results.items():
        require(abs(predicted / peak - 1) <= MAX_ERROR, f"the prediction at {sequence} is too far off")
        on_line = base + rise * (sequence - first) / (last - first)
        require(abs(peak - on_line) <= MAX_BEND * rise, f"the peak at {sequence} is off the line")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="such as train.recompute=true"
    )
    args = parser.parse_args()
    with exit_on_failure():
        check(args.mila, args.set)


if __name__ == "__main__":
    main()
