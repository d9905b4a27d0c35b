"""Checks a wheel from `scripts/release` as a user gets it: in a clean environment, with no Rust on the path.

It runs the README's example as it stands, and then compares the package's training and decoding with the
stand-alone binary's. Each side is a whole process, so Python's start and its imports count against it.
"""

import csv
import json
import os
import random
import re
import shutil
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import ROOT, Mila, argument_parser, check_all, cpu_name, positive, require, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN = f"""
import csv, mila
rows = list(csv.DictReader(open("qa.csv")))
mila.train("smollm2-lora", init="{MODEL}", data=rows, out="ours", set={{"train.epochs": 4}})
"""
DECODE = f"""
import json, mila
model = mila.load("{MODEL}", weights="int8")
options = dict(seed=1, max_tokens=2000, ignore_eos=True)
"""
WHOLE = DECODE + 'print(json.dumps(vars(model.generate("Once upon", **options))))'
STREAMED = DECODE + 'print(json.dumps({"text": "".join(model.stream("Once upon", **options))}))'
# How much slower than the binary the package may be.
TOLERANCE = 0.03


def write_questions() -> None:
    queues = {
        "billing": ["invoice", "refund", "card"],
        "shipping": ["parcel", "courier"],
        "login": ["password"],
    }
    troubles = ["My {} has gone wrong.", "Where is my {}?", "Please help with the {}.", "I have lost a {}."]
    draw = random.Random(0)
    with Path("qa.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["question", "answer"])
        for ticket in range(400):
            queue = draw.choice(list(queues))
            table.writerow(
                [f"Ticket {ticket}: {draw.choice(troubles).format(draw.choice(queues[queue]))}", queue]
            )


def check_example(python: Path) -> str:
    found = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert found is not None
    lines = len(found[1].splitlines())
    require(lines <= 10, f"the example has {lines} lines")
    done = run(python, "-c", found[1])
    return f"its {lines} lines took {done.seconds:.0f} s, and printed {done.stdout!r}"


def compared(pairs: list[tuple[float, float]]) -> str:
    ratios = [theirs / ours for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    summary = (
        f"the same bits, at {ratio:.3f} of the binary's speed (from {min(ratios):.3f} to {max(ratios):.3f})"
    )
    require(ratio >= 1 - TOLERANCE, summary)
    return summary


def check_training(python: Path, mila: Mila, rounds: int) -> str:
    pairs = []
    for _ in range(rounds):
        options = ["--init", MODEL, "--data", "qa.csv", "--out", "theirs", "--set", "train.epochs=4"]
        pairs.append((run(python, "-c", TRAIN).seconds, mila("train", "smollm2-lora", *options).seconds))
        ours, theirs = (Path(side, "model.safetensors").read_bytes() for side in ["ours", "theirs"])
        require(ours == theirs, "the weights differ")
        shutil.rmtree("ours")
        shutil.rmtree("theirs")
    return compared(pairs)


def check_decoding(python: Path, program: str, mila: Mila, rounds: int) -> str:
    options = [
        "--weights",
        "int8",
        "--prompt",
        "Once upon",
        "--seed",
        1,
        "--max-tokens",
        2000,
        "--ignore-eos",
    ]
    pairs = []
    for _ in range(rounds):
        ours = run(python, "-c", program)
        theirs = mila("generate", MODEL, *options)
        expected = theirs.json()
        same = [value == expected[key] for key, value in json.loads(ours.stdout).items() if key in expected]
        require(all(same) and bool(same), "the completions differ")
        pairs.append((ours.seconds, theirs.seconds))
    return compared(pairs)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument(
        "--rounds", type=positive, default=3, help="of training; decoding has four times as many (default: 3)"
    )
    parser.add_argument("--only", nargs="+", choices=["example", "training", "decoding", "streaming"])
    args = parser.parse_args()
    wheel = args.wheel.resolve()
    args.mila.binary = str(Path(args.mila.binary).resolve())
    print(cpu_name())
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        places = os.environ["PATH"].split(os.pathsep)
        os.environ["PATH"] = os.pathsep.join(
            place for place in places if not shutil.which("cargo", path=place)
        )
        run(sys.executable, "-m", "venv", "venv")
        python = Path(folder, "venv/bin/python")
        run(python, "-m", "pip", "install", "--quiet", wheel, "pandas")
        write_questions()
        checks = {
            "example": lambda: check_example(python),
            "training": lambda: check_training(python, args.mila, args.rounds),
            "decoding": lambda: check_decoding(python, WHOLE, args.mila, 4 * args.rounds),
            "streaming": lambda: check_decoding(python, STREAMED, args.mila, 4 * args.rounds),
        }
        check_all(args.only or checks, lambda name: checks[name]())


if __name__ == "__main__":
    main()
