"""Measures `mila quantize` on a text that it has not seen, beside plain rounding and beside llama.cpp.

For mila's format it gives the seconds, the size, the KL by `mila eval --against`, and the decoding speed.
With --llama, it also makes GGUF files, and llama.cpp's own llama-perplexity gives each one's KL. The
importance matrix is made from the second half of the text, and the KL is measured on the start of the first.
"""

import re
import statistics
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import argument_parser, available_cores, cpu_name, exit_on_failure, positive, require

MEASURED_CHARACTERS = 30_000
WINDOW = 512
IMPORTANCE_WINDOWS = 32


def check_own_format(args: Any, text: Path, folder: Path) -> None:
    options = ("--threads", args.threads, "--device", "cpu")
    made = args.mila("quantize", args.model, "--weights", "int4", "--out", folder / "calibrated", *options)
    print(f"`mila quantize` took {made.json()['elapsed_s']:.0f} s and {made.peak_bytes / 1e6:,.0f} MB\n")
    plain = args.mila(
        "export", args.model, "--format", "mila", "--weights", "int4", "--out", folder / "plain"
    )
    sizes = {"plain": plain.json()["weight_bytes"], "calibrated": made.json()["weight_bytes"]}

    rates: dict[str, list[float]] = {name: [] for name in sizes}
    for _ in range(args.rounds):
        for name in sizes:
            rates[name].append(
                args.mila("bench", "decode", folder / name, *options).json()["decode_tokens_per_s"]
            )
    print("| int4 | MB | KL | Top-1 agreement | Perplexity | Decoded tokens/s |\n|---|--:|--:|--:|--:|--:|")
    kl = {}
    for name, size in sizes.items():
        found = args.mila("eval", folder / name, "--data", text, "--against", args.model, *options).json()
        kl[name] = found["kl"]
        quality = f"{found['kl']:.4f} | {found['top1_agreement']:.1%} | {found['perplexity']:.2f}"
        print(f"| {name} | {size / 1e6:.1f} | {quality} | {statistics.median(rates[name]):.0f} |")
    original = args.mila("eval", args.model, "--data", text, *options).json()
    print(f"| the original | | | | {original['perplexity']:.2f} | |")
    require(kl["calibrated"] <= kl["plain"] / 2, "calibrating has not halved the KL")


def check_gguf(args: Any, text: Path, other_text: Path, folder: Path) -> None:
    def llama(program: str, *arguments: object) -> str:
        words = [str(word) for word in [args.llama / program, *arguments]]
        finished = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace", check=False)
        require(finished.returncode == 0, f"{program} failed: {finished.stderr[-500:]}")
        return finished.stdout + finished.stderr

    whole = folder / "f32.gguf"
    ours = folder / "ours.gguf"
    theirs = folder / "theirs.gguf"
    windows = ("-c", WINDOW, "-t", args.threads)
    args.mila("export", args.model, "--weights", "f32", "--out", whole)
    args.mila("quantize", args.model, "--weights", "int4", "--out", ours, "--threads", args.threads)
    importance = folder / "importance.gguf"
    llama(
        "llama-imatrix",
        "-m",
        whole,
        "-f",
        other_text,
        "-o",
        importance,
        "--chunks",
        IMPORTANCE_WINDOWS,
        *windows,
    )
    llama("llama-quantize", "--imatrix", importance, whole, theirs, "Q4_0")

    logits = ("--kl-divergence-base", folder / "logits")
    llama("llama-perplexity", "-m", whole, "-f", text, *logits, *windows)
    print("\n| Q4_0 | File MB | KL in llama.cpp |\n|---|--:|--:|")
    kl = []
    for name, file in [("mila quantize", ours), ("llama-quantize, with an importance matrix", theirs)]:
        printed = llama("llama-perplexity", "-m", file, *logits, "--kl-divergence", *windows)
        kl += [float(value) for value in re.findall(r"Mean\s+KLD:\s+([\d.]+)", printed)]
        print(f"| {name} | {file.stat().st_size / 1e6:.1f} | {kl[-1]:.4f} |")
    require(kl[0] < kl[1], "llama.cpp's file is nearer to the original")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True, help="a text of some hundred kilobytes")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="turns at decoding (default: 3)")
    args = parser.parse_args()

    print(f"{cpu_name()}; threads: {args.threads}\n")
    with exit_on_failure(), TemporaryDirectory() as name:
        folder = Path(name)
        whole = args.data.read_text()
        middle = len(whole) // 2
        (folder / "measured.txt").write_text(whole[: min(middle, MEASURED_CHARACTERS)])
        (folder / "other.txt").write_text(whole[middle:])
        check_own_format(args, folder / "measured.txt", folder)
        if args.llama:
            check_gguf(args, folder / "measured.txt", folder / "other.txt", folder)


if __name__ == "__main__":
    main()
