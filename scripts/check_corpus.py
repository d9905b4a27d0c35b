"""Checks that the heap of preparing and training does not grow with the corpus, and gives the rate.

It tokenizes the first 100 MB of a text file and trains a few steps, and then does so with its first 1 GB. A
shorter text is repeated. The heap is the most anonymous memory that Linux shows for the process. It
prints a Markdown table.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import argument_parser, exit_on_failure, positive, require

MAX_GROWTH = 1.5


def write_corpus(source: Path, target: Path, size: int) -> None:
    """Writes whole lines of `source`, repeating it if need be, up to `size` bytes."""
    require(source.stat().st_size > 0, f"{source} is empty")
    with target.open("wb") as out:
        while True:
            with source.open("rb") as lines:
                for line in lines:
                    if (size := size - len(line)) < 0:
                        return
                    out.write(line)


def watch(command: list[str], cache: Path) -> tuple[str, int]:
    """What a command printed, and its peak heap in bytes."""
    variables = os.environ | {"MILA_CACHE": str(cache)}
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, encoding="utf-8") as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
        require(process.returncode == 0, f"mila ended with status {process.returncode}")
        return process.communicate()[0], peak


def measure(binary: str, text: Path, megabytes: int, changes: list[str]) -> int:
    """Prints a row, and gives the larger heap."""
    with TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus" + text.suffix)
        cache = Path(folder, "cache")
        write_corpus(text, corpus, megabytes * 10**6)
        settings = ["train.steps=5", "train.batch=2", "data.validation=0.00001", *changes]
        shared = ["llama-small", "--json", "--data", str(corpus), *(f"--set={change}" for change in settings)]
        printed, preparing = watch([binary, "prepare", *shared], cache)
        _, training = watch([binary, "train", *shared, "--device=cpu", f"--out={folder}/run"], cache)
    result = json.loads(printed)
    tokens = result["tokens"] + result["val_tokens"]
    seconds = result["elapsed_s"]
    rates = f"{seconds:.1f} | {megabytes / seconds:.1f} | {tokens / seconds / 1e6:.1f}"
    print(
        f"| {megabytes:,} | {tokens:,} | {rates} | {preparing / 1e6:.0f} | {training / 1e6:.0f} |", flush=True
    )
    return max(preparing, training)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("text", type=Path, help="a file of text or JSON Lines, in UTF-8")
    parser.add_argument("--megabytes", type=positive, default=100, help="the smaller size (default: 100)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="such as tokenizer=byte"
    )
    args = parser.parse_args()
    print("| Corpus, MB | Tokens | Seconds | MB/s | Million tokens/s | Heap of prepare, MB | Of train, MB |")
    print("|--:" * 7 + "|", flush=True)
    with exit_on_failure():
        small, large = (measure(args.mila.binary, args.text, args.megabytes * n, args.set) for n in (1, 10))
        require(large <= MAX_GROWTH * small, f"the heap grew {large / small:.2f} times")


if __name__ == "__main__":
    main()
