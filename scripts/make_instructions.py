"""Writes a small made-up instruction set: train.jsonl and held_out.jsonl, which share no prompt."""

import argparse
import json
import random
from pathlib import Path

WORDS = (
    "apple river stone cloud tiger candle window garden pencil mirror forest button bridge lemon "
    "castle rabbit ladder pillow rocket violin island hammer carpet monkey bottle desert engine"
)


def example(draw: random.Random) -> tuple[str, str]:
    """An instruction and its answer."""
    words = draw.sample(WORDS.split(), draw.randint(3, 5))
    numbers = draw.sample(range(1, 100), 3)
    listed = ", ".join(words)
    numerals = ", ".join(map(str, numbers))
    tasks = [
        (f"Reverse this list: {listed}", f"Reversed, it is {', '.join(reversed(words))}."),
        (f"Give the last word of: {listed}", f"The last word is {words[-1]}."),
        (f"Count the words in: {listed}", f"There are {len(words)} words."),
        (f"Write in capitals: {words[0]} {words[1]}", f"{words[0].upper()} {words[1].upper()}"),
        (f"Write as a JSON list: {listed}", json.dumps(words)),
        (f"Pick the largest of {numerals}", f"The largest is {max(numbers)}."),
        (f"Sort these numbers: {numerals}", f"In order: {', '.join(map(str, sorted(numbers)))}."),
    ]
    return draw.choice(tasks)


def write(folder: Path, train: int = 2000, held_out: int = 50) -> tuple[Path, Path]:
    """Writes the training and the held-out file in `folder`, and gives their paths."""
    draw = random.Random(0)
    answers = dict[str, str]()
    while len(answers) < train + held_out:
        answers.setdefault(*example(draw))
    records = [
        {"prompt": f"Instruction: {ask}\nAnswer:", "completion": f" {say}"} for ask, say in answers.items()
    ]
    paths = folder / "train.jsonl", folder / "held_out.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    for path, part in zip(paths, (records[:train], records[train:]), strict=True):
        path.write_text("".join(json.dumps(record) + "\n" for record in part), encoding="utf-8")
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write them")
    print(*write(parser.parse_args().folder), sep="\n")


if __name__ == "__main__":
    main()
