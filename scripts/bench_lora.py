"""Times the smollm2-lora recipe beside PEFT and TRL at their best, and prints Markdown tables.

A step is 2 x 256 random tokens, all of them scored. PEFT runs with each setting that bench_train.py tries.

With --data it also times an epoch, from the command to the saved adapters, beside TRL's SFTTrainer with the
eager setting that had the fastest step. Every tenth record is held out. Both sides take the same number of
steps, and `mila eval` scores both results on the held-out answers.
"""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import (
    Finished,
    Mila,
    argument_parser,
    available_cores,
    cpu_name,
    exit_on_failure,
    positive,
    require,
)
from peers import Torch, take_turns, torch_settings
from workloads import LORA_BATCH, LORA_SEQUENCE, LORA_TIMED_STEPS

RECIPE = "smollm2-lora"


@dataclass(frozen=True)
class Steps:
    trainable: int
    step_s: list[float]
    peak_bytes: int

    @staticmethod
    def of(finished: Finished) -> "Steps":
        printed = json.loads(finished.stdout.splitlines()[-1])
        return Steps(printed["trainable"], printed["step_s"], finished.peak_bytes)


def rate(runs: list[Steps]) -> float:
    return LORA_BATCH * LORA_SEQUENCE / statistics.median(s for run in runs for s in run.step_s)


def compare_steps(mila: Mila, model: str, threads: int, rounds: int) -> Torch:
    """Prints the table, and returns the fastest eager setting."""

    def ours() -> Steps:
        size = ("--set", f"train.batch={LORA_BATCH}", "--set", f"train.sequence={LORA_SEQUENCE}")
        # As in PEFT, each of Gated DeltaNet's four input projections gets an adapter of its own.
        targets = ("--set", 'model.lora.targets=["*_proj*"]')
        options = ("--steps", LORA_TIMED_STEPS, "--threads", threads, "--device", "cpu")
        return Steps.of(mila("bench", "train", RECIPE, "--init", model, *size, *targets, *options))

    def theirs(torch: Torch) -> Steps:
        return Steps.of(torch("peft_peer.py", "step", "--model", model, "--threads", threads))

    settings = {f"PEFT, {torch.name}": torch for torch in torch_settings()}
    peers: dict[str, Callable[[], Steps]] = {name: partial(theirs, settings[name]) for name in settings}
    results = take_turns({"mila": ours}, peers, rate, rounds)
    trainable = {run.trainable for runs in results.values() for run in runs}
    require(len(trainable) == 1, f"the sides train different numbers of parameters: {trainable}")

    best = max(rate(results[name]) for name in peers)
    print("| A step | Rounds | Tokens/s | Over the best peer | Peak MB |\n|---|--:|--:|--:|--:|")
    for name, runs in results.items():
        peak = max(run.peak_bytes for run in runs) / 1e6
        print(f"| {name} | {len(runs)} | {rate(runs):,.0f} | {rate(runs) / best:.2f} | {peak:,.0f} |")
    eager = [name for name in settings if not settings[name].compiled]
    return settings[max(eager, key=lambda name: rate(results[name]))]


def as_chat(record: dict[str, str]) -> dict[str, Any]:
    """An Alpaca record as TRL takes it, with the turns that mila reads from it."""
    question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
    return {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": record["output"]}],
    }


def write_lines(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def compare_epochs(mila: Mila, torch: Torch, model: str, data: Path, threads: int, folder: Path) -> None:
    records = json.loads(data.read_text())
    kept = [record for index, record in enumerate(records) if index % 10]
    train = write_lines(folder / "train.jsonl", kept)
    chats = write_lines(folder / "chats.jsonl", [as_chat(record) for record in kept])
    held_out = write_lines(folder / "held-out.jsonl", records[::10])

    validation = f"data.validation={json.dumps([str(held_out)])}"
    arguments = ("train", RECIPE, "--init", model, "--data", train, "--set", validation)
    ours = mila(*arguments, "--out", folder / "run", "--threads", threads, "--device", "cpu")
    batch = round(len(kept) / ours.json()["steps"])
    shared = ("--model", model, "--out", folder / "trl", "--threads", threads)
    theirs = torch("peft_peer.py", "epoch", "--data", chats, "--batch", batch, *shared)
    torch("peft_peer.py", "merge", *shared)

    print("\n| An epoch | Seconds | TRL's over it | Held-out loss | Peak MB |\n|---|--:|--:|--:|--:|")
    for name, finished, result in [
        ("mila", ours, folder / "run"),
        (f"TRL, {torch.name}, {batch} records a step", theirs, folder / "trl/merged"),
    ]:
        loss = mila("eval", result, "--data", held_out, "--weights", "f32", "--device", "cpu").json()["loss"]
        seconds, peak = finished.seconds, finished.peak_bytes / 1e6
        print(f"| {name} | {seconds:.1f} | {theirs.seconds / seconds:.2f} | {loss:.4f} | {peak:,.0f} |")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="a JSON list of Alpaca records, for the epoch")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side's steps (default: 3)")
    args = parser.parse_args()

    print(f"{cpu_name()}; threads: {args.threads}\n")
    with exit_on_failure(), TemporaryDirectory() as folder:
        fastest = compare_steps(args.mila, args.model, args.threads, args.rounds)
        if args.data:
            compare_epochs(args.mila, fastest, args.model, args.data, args.threads, Path(folder))


if __name__ == "__main__":
    main()
