"""Fine-tunes a real model on records (SFT) with the recipe's defaults, and checks the result.

loss     before any update, the loss is transformers' on each record alone
epoch    one epoch lowers the held-out loss, and replies stop
order    a sorted and a shuffled copy of a labelled table reach the same accuracy, at three seeds
"""

import csv
import json
import random
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import make_instructions
from common import Mila, argument_parser, check_all, require

TOLERANCE = 1e-3
QUEUES = {
    "billing": ["was charged twice", "need an invoice", "want a refund", "see a fee that I don't know"],
    "delivery": [
        "am waiting for my parcel",
        "got a crushed box",
        "can't track my order",
        "missed the courier",
    ],
    "login": ["forgot my password", "am locked out", "get no sign-in code", "can't reset my username"],
    "repair": [
        "have a cracked screen",
        "hear the fan rattle",
        "can't turn the device on",
        "have a dead battery",
    ],
}
OPENINGS = ["Hello, I", "I", "Sorry, but I", "Help! I", "Since Monday I", "Good morning. I", "Once again I"]

Record = dict[str, str]


def question(record: Record) -> str:
    return "\n\n".join(part for part in (record["instruction"], record.get("input")) if part)


def transformers_loss(model: str, records: list[Record]) -> tuple[float, int]:
    """The mean loss over the answers, each with its end token, and their count."""
    import torch  # Only now, as this process's memory would count towards mila's peak.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    total = 0.0
    count = 0
    for record in records:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": question(record)}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            chat.append({"role": "assistant", "content": record["output"]})
            whole = tokenizer.apply_chat_template(chat)["input_ids"]
            whole = whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1]
        else:
            asked = f"user:\n{question(record)}\nassistant:\n"
            prompt = tokenizer.encode(asked)
            whole = tokenizer.encode(asked + record["output"] + tokenizer.eos_token)
        logits = network(torch.tensor([whole[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        answer = torch.tensor(whole[len(prompt) :])
        total += torch.nn.functional.cross_entropy(logits, answer, reduction="sum").item()
        count += len(answer)
    return total / count, count


def check_loss(mila: Mila, model: str, data: Path, folder: Path) -> str:
    untrained = ["--set", "train.steps=0", "--set", f"data.validation={json.dumps([str(data)])}"]
    exact = ["--set", "model.quantization={}", "--out", folder / "untrained"]
    validated = mila("train", "smollm2-lora", "--init", model, "--data", data, *untrained, *exact).json()
    evaluated = mila("eval", model, "--data", data).json()
    theirs, tokens = transformers_loss(model, json.loads(data.read_text(encoding="utf-8")))
    summary = (
        f"validation {validated['val_loss']:.6f} and eval {evaluated['loss']:.6f} over {evaluated['tokens']} "
        f"tokens, against transformers' {theirs:.6f} over {tokens}"
    )
    gap = max(abs(ours - theirs) for ours in (validated["val_loss"], evaluated["loss"]))
    require(gap <= TOLERANCE and evaluated["tokens"] == tokens, summary)
    return summary


def check_epoch(mila: Mila, model: str, data: Path, folder: Path) -> str:
    tune = ["train", "smollm2-lora", "--init", model, "--data", data]
    run = folder / "tuned"
    before = mila(*tune, "--set", "train.steps=0", "--out", folder / "before").json()["val_loss"]
    finished = mila(*tune, "--out", run)
    seconds = finished.seconds
    trained = finished.json()

    train = json.loads((run / "config.json").read_text())["train"]
    tokens = sum(json.loads(line)["tokens"] for line in (run / "metrics.jsonl").read_text().splitlines())
    padding = 1 - tokens / (train["steps"] * train["batch"] * train["sequence"])
    asked = random.Random(0).sample(json.loads(data.read_text(encoding="utf-8")), 30)
    turns = "".join(f"{' '.join(question(record).split())}\n/reset\n" for record in asked)
    chat = [mila.binary, "chat", str(run), "--temperature", "0", "--log", str(folder / "chat.jsonl")]
    subprocess.run([*chat, "--max-tokens", "256"], input=turns.encode(), capture_output=True, check=True)
    replies = [json.loads(line) for line in (folder / "chat.jsonl").read_text(encoding="utf-8").splitlines()]
    stopped = sum(reply["finish"] == "eos" for reply in replies)
    summary = (
        f"held-out loss from {before:.3f} to {trained['val_loss']:.3f} in {trained['steps']} steps of "
        f"{train['batch']} x {train['sequence']}, {padding:.0%} unfilled; {seconds:.0f} s, peak "
        f"{finished.peak_bytes / 1e6:.0f} MB; {stopped} of {len(asked)} replies stop"
    )
    require(trained["val_loss"] < before and stopped == len(asked), summary)
    return summary


def check_order(mila: Mila, model: str, _: Path, folder: Path) -> str:
    draw = random.Random(0)
    learnt = list[tuple[str, str]]()
    unseen = list[tuple[str, str]]()
    for queue, troubles in QUEUES.items():
        tickets = [
            (f"{opening} {trouble}.\nQueue:", f" {queue}") for opening in OPENINGS for trouble in troubles
        ]
        draw.shuffle(tickets)
        learnt += tickets[:20]
        unseen += tickets[20:]
    prompts = [word for prompt, _queue in unseen for word in ("--prompt", prompt)]
    scores = {"sorted": list[int](), "shuffled": list[int]()}
    for name, rows in {"sorted": learnt, "shuffled": draw.sample(learnt, len(learnt))}.items():
        table = folder / f"{name}.csv"
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("prompt", "completion"), *rows])
        for seed in range(3):
            run = folder / f"{name}-{seed}"
            mila(
                "train",
                "smollm2-lora",
                "--init",
                model,
                "--data",
                table,
                "--set",
                f"train.seed={seed}",
                "--out",
                run,
            )
            lines = mila("generate", run, *prompts, "--temperature", 0, "--max-tokens", 8).stdout.splitlines()
            answers = zip(lines, unseen, strict=True)
            scores[name].append(sum(json.loads(line)["text"] == queue for line, (_, queue) in answers))
    summary = f"of {len(unseen)} unseen tickets, right at each seed: {scores}"
    require(scores["sorted"] == scores["shuffled"], summary)
    return summary


CHECKS = {"epoch": check_epoch, "order": check_order, "loss": check_loss}


def check(mila: Mila, model: str, data: Path | None, name: str) -> str:
    with TemporaryDirectory() as folder:
        if data is None:
            draw = random.Random(0)
            data = Path(folder, "made-up.json")
            pairs = dict(make_instructions.example(draw) for _ in range(400))
            data.write_text(json.dumps([{"instruction": ask, "output": say} for ask, say in pairs.items()]))
        return CHECKS[name](mila, model, data.resolve(), Path(folder))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--data", type=Path, help="a JSON list in Alpaca's layout (default: a made-up one)")
    parser.add_argument("--only", choices=CHECKS, help="run just this check")
    args = parser.parse_args()
    check_all([args.only] if args.only else CHECKS, partial(check, args.mila, args.model, args.data))


if __name__ == "__main__":
    main()
