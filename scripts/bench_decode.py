"""Times prefill and decoding in mila and in llama.cpp on this CPU, and prints a Markdown table.

The sides take turns, each run in a process of its own, and a rate is the median of all rounds. llama.cpp
should be built with -DGGML_NATIVE=ON. It runs with flash attention and without, and the faster counts.
"""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import Mila, argument_parser, available_cores, cpu_name, exit_on_failure, positive, run

REPEATS = 3


@dataclass(frozen=True)
class Case:
    weights: str
    gguf: str
    batch: int = 1
    prompt_tokens: int = 256
    new_tokens: int = 64


CASES = {
    "f32": Case("f32", "F32"),
    "bf16": Case("bf16", "F16"),
    "int8": Case("int8", "Q8_0"),
    "int4": Case("int4", "Q4_0"),
    "batch": Case("int8", "Q8_0", batch=16, prompt_tokens=32),
}


@dataclass(frozen=True)
class Rates:
    prefill: float
    decode: float
    bandwidth_share: float = 0.0


def time_mila(mila: Mila, model: str, case: Case, threads: int) -> Rates:
    rates = mila(
        *("bench", "decode", model, "--weights", case.weights, "--batch", case.batch, "--runs", REPEATS),
        *("--prompt-tokens", case.prompt_tokens, "--new-tokens", case.new_tokens),
        *("--threads", threads, "--device", "cpu"),
    ).json()
    return Rates(rates["prefill_tokens_per_s"], rates["decode_tokens_per_s"], rates["bandwidth_share"])


def time_llama(programs: Path, models: Path, case: Case, threads: int, flash: str) -> Rates:
    """llama-batched-bench decodes after the prompt, as mila does. llama-bench starts from an empty cache."""
    printed = run(
        *(programs / "llama-batched-bench", "-m", models / f"{case.gguf}.gguf", "-fa", flash, "-c", 4096),
        *("-npp", case.prompt_tokens, "-ntg", case.new_tokens, "-npl", ",".join([str(case.batch)] * REPEATS)),
        *("-t", threads, "-tb", threads, "--output-format", "jsonl"),
    ).stdout
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return median([Rates(line["speed_pp"], line["speed_tg"]) for line in lines])


def median(runs: list[Rates]) -> Rates:
    return Rates(*(statistics.median(vars(rates)[key] for rates in runs) for key in vars(runs[0])))


def row(case: Case, sides: list[Callable[[], Rates]], rounds: int) -> str:
    runs = [[side() for side in sides] for _ in range(rounds)]
    ours, *peers = (median(list(side)) for side in zip(*runs, strict=True))
    prefill = max(peer.prefill for peer in peers)
    decode = max(peer.decode for peer in peers)
    return (
        f"| {case.weights} against {case.gguf} | {case.batch} x {case.prompt_tokens} "
        f"| {ours.prefill:,.0f} | {prefill:,.0f} | {ours.prefill / prefill:.2f} "
        f"| {ours.decode:,.0f} | {decode:,.0f} | {ours.decode / decode:.2f} | {ours.bandwidth_share:.0%} |"
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama-batched-bench")
    parser.add_argument("--gguf", type=Path, required=True, help="a folder with F32, F16, Q8_0 and Q4_0.gguf")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case named {unknown[0]}; choose from {', '.join(CASES)}")

    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}\n")
    print("| Weights | Prompts | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio | Of bandwidth |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with exit_on_failure():
        for case in (CASES[name] for name in args.cases or CASES):
            ours = partial(time_mila, args.mila, args.model, case, args.threads)
            theirs = partial(time_llama, args.llama, args.gguf, case, args.threads)
            print(row(case, [ours, partial(theirs, "on"), partial(theirs, "off")], args.rounds), flush=True)


if __name__ == "__main__":
    main()
