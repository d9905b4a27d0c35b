"""Times an epoch of the smollm2-dpo recipe beside TRL's DPOTrainer, and prints a Markdown table.

The data is a JSON list of Alpaca records with `chosen` and `rejected`. Every tenth is held out, and each
side validates on those once, at its end. TRL takes the setting and the micro-batch that are fastest on the
first few pairs. mila's time is that of the whole command, with the reference model's pass.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench_lora import write_lines
from common import argument_parser, available_cores, cpu_name, exit_on_failure, positive
from peers import Torch, torch_settings

TRIAL_PAIRS = 16


def as_chats(record: dict[str, str]) -> dict[str, Any]:
    """A record as TRL takes it, with the turns that mila reads from it."""
    question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
    answers = {side: [{"role": "assistant", "content": record[side]}] for side in ["chosen", "rejected"]}
    return {"prompt": [{"role": "user", "content": question}]} | answers


def compare(args: Any, folder: Path) -> None:
    pairs = [as_chats(record) for record in json.loads(args.data.read_text())]
    kept = [pair for index, pair in enumerate(pairs) if index % 10]
    train = write_lines(folder / "train.jsonl", kept)
    trial = write_lines(folder / "trial.jsonl", kept[:TRIAL_PAIRS])
    held_out = write_lines(folder / "held-out.jsonl", pairs[::10])

    def trl(torch: Torch, batch: int, *data: object) -> Any:
        options = ("--model", args.model, "--out", folder / "trl", "--threads", args.threads)
        finished = torch("dpo_peer.py", *options, "--batch", batch, "--data", *data)
        return json.loads(finished.stdout.splitlines()[-1]) | {"peak": finished.peak_bytes}

    torch = min(torch_settings(compiled=False), key=lambda torch: trl(torch, 4, trial)["seconds"])
    batch = min([2, 4, 8], key=lambda batch: trl(torch, batch, trial)["seconds"])

    changes = [f"data.validation={json.dumps([str(held_out)])}", "train.eval_every=0"]
    options = ["--init", args.model, "--data", train, "--out", folder / "run", "--device", "cpu"]
    options += [word for change in changes for word in ("--set", change)]
    ours = args.mila("train", "smollm2-dpo", *options, "--threads", args.threads)
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    own = {"loss": last["val_loss"], "accuracy": last["val_rewards/accuracies"]}
    own |= {"seconds": ours.seconds, "peak": ours.peak_bytes}
    theirs = trl(torch, batch, train, "--held-out", held_out)

    print("| An epoch | Seconds | TRL's over it | Held-out loss | Preference accuracy | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, side in [("mila", own), (f"TRL, {torch.name}, {batch} pairs at once", theirs)]:
        time = f"{side['seconds']:.0f} | {theirs['seconds'] / side['seconds']:.2f}"
        print(
            f"| {name} | {time} | {side['loss']:.4f} | {side['accuracy']:.1%} | {side['peak'] / 1e6:,.0f} |"
        )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    args = parser.parse_args()
    print(f"{cpu_name()}; threads: {args.threads}\n")
    with exit_on_failure(), TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
