"""Times prefill and decoding in mila, llama.cpp and ik_llama.cpp on this CPU, and prints a Markdown table.

Build the peers with -DGGML_NATIVE=ON, or for a run with MILA_ISA=avx2, for AVX2 alone. Each runs with flash
attention and without, ik_llama.cpp also with its weights repacked. The fastest counts, for prefill and for
decoding separately.

The sides take turns, each run in a process of its own, and a rate is the median of all rounds.
"""

import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir

from common import (
    CheckError,
    Mila,
    argument_parser,
    available_cores,
    cpu_name,
    exit_on_failure,
    positive,
    require,
    run,
)

REPEATS = 3
HEADER = """\
| Weights | Prompts | Prefill | Best peer | Ratio | Decode | Best peer | Ratio | Of bandwidth | MB | Peer |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"""
# The settings that each peer is tried with.
LLAMA = [["-fa", "on"], ["-fa", "off"]]
IK_LLAMA = [["-fa", "on", "-rtr"], ["-fa", "on"], ["-fa", "off", "-rtr"]]


@dataclass(frozen=True)
class Case:
    """Without `weights`, mila reads the peers' file."""

    weights: str | None
    gguf: str
    batch: int = 1
    prompt_tokens: int = 256
    new_tokens: int = 64


CASES = {
    "f32": Case("f32", "F32"),
    "bf16": Case("bf16", "F16"),
    "int8": Case("int8", "Q8_0"),
    "int4": Case("int4", "Q4_0"),
    "q8_0": Case(None, "Q8_0"),
    "q4_0": Case(None, "Q4_0"),
    "q4_k_m": Case(None, "Q4_K_M"),
    "four": Case("int4", "Q4_0", batch=4),
    "sixteen": Case("int8", "Q8_0", batch=16, prompt_tokens=32),
}


@dataclass(frozen=True)
class Rates:
    prefill: float
    decode: float
    peak_bytes: float
    bandwidth_share: float = 0.0


def time_mila(mila: Mila, model: str, models: Path, case: Case, threads: int) -> Rates:
    source = (model, "--weights", case.weights) if case.weights else (models / f"{case.gguf}.gguf",)
    rates = mila(
        *("bench", "decode", *source, "--batch", case.batch, "--runs", REPEATS),
        *("--prompt-tokens", case.prompt_tokens, "--new-tokens", case.new_tokens),
        *("--threads", threads, "--device", "cpu"),
    ).json()
    # The benchmark holds a buffer to measure the bandwidth, so the peak memory is taken without it.
    prompts = ("--prompt-ids", ",".join(map(str, range(case.prompt_tokens)))) * case.batch
    generated = mila(
        *("generate", *source, *prompts, "--max-tokens", case.new_tokens),
        *("--ignore-eos", "--threads", threads, "--device", "cpu"),
    )
    speeds = (rates["prefill_tokens_per_s"], rates["decode_tokens_per_s"])
    return Rates(*speeds, generated.peak_bytes, rates["bandwidth_share"])


def time_peer(programs: Path, flags: list[str], models: Path, case: Case, threads: int) -> Rates:
    """llama-batched-bench decodes after the prompt, as mila does. llama-bench starts from an empty cache."""
    finished = run(
        # ik_llama.cpp logs its table to standard error, and to a file in the folder that it runs in.
        *("sh", "-c", 'cd "$0" && exec "$@" 2>&1', gettempdir(), programs.resolve() / "llama-batched-bench"),
        *("-m", models.resolve() / f"{case.gguf}.gguf", "-c", 4096, "-t", threads, "-tb", threads, *flags),
        *("-npp", case.prompt_tokens, "-ntg", case.new_tokens, "-npl", ",".join([str(case.batch)] * REPEATS)),
    )
    printed = finished.stdout
    # The columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG, T and S.
    table = [row.split("|") for row in re.findall(r"\|((?: +[\d.]+ \|){10})", printed)]
    require(len(table) == REPEATS, f"expected {REPEATS} rows of rates from {programs}, got:\n{printed}")
    return median([Rates(float(row[5]), float(row[7]), finished.peak_bytes) for row in table])


def median(runs: list[Rates]) -> Rates:
    return Rates(*(statistics.median(vars(rates)[key] for rates in runs) for key in vars(runs[0])))


def fastest(rates: dict[str, Rates]) -> tuple[str, str]:
    """The names of the fastest at prefill, and at decoding."""
    return max(rates, key=lambda name: rates[name].prefill), max(rates, key=lambda name: rates[name].decode)


def row(case: Case, ours: Callable[[], Rates], peers: dict[str, Callable[[], Rates]], rounds: int) -> str:
    own_runs = []
    peer_runs: dict[str, list[Rates]] = {name: [] for name in peers}
    for _ in range(rounds):
        own_runs.append(ours())
        for name, peer in peers.items():
            try:
                peer_runs[name].append(peer())
            except CheckError as error:
                print(f"{name} fails here, and is left out: {error}", file=sys.stderr)
        theirs = {name: median(runs) for name, runs in peer_runs.items() if runs}
        require(bool(theirs), "no peer ran")
        prefills, decodes = fastest(theirs)
        prefill = theirs[prefills].prefill
        decode = theirs[decodes].decode
        # A peer drops out once it is a fifth behind at both.
        peers = {
            name: peer
            for name, peer in peers.items()
            if name in theirs
            and (theirs[name].prefill >= 0.8 * prefill or theirs[name].decode >= 0.8 * decode)
        }
    own = median(own_runs)
    return (
        f"| {case.weights or case.gguf} against {case.gguf} | {case.batch} x {case.prompt_tokens} "
        f"| {own.prefill:,.0f} | {prefill:,.0f} ({prefills}) | {own.prefill / prefill:.2f} "
        f"| {own.decode:,.0f} | {decode:,.0f} ({decodes}) | {own.decode / decode:.2f} "
        f"| {own.bandwidth_share:.0%} "
        f"| {own.peak_bytes / 1e6:,.0f} | {theirs[decodes].peak_bytes / 1e6:,.0f} |"
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's llama-batched-bench")
    parser.add_argument("--ik-llama", type=Path, help="the folder of ik_llama.cpp's")
    parser.add_argument("--gguf", type=Path, required=True, help="a folder with Q8_0.gguf and the like")
    parser.add_argument("--ik-gguf", type=Path, help="another such folder for ik_llama.cpp")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case named {unknown[0]}; choose from {', '.join(CASES)}")
    if not (args.llama or args.ik_llama):
        parser.error("give --llama, --ik-llama or both")

    programs = [
        ("llama.cpp", args.llama, LLAMA, args.gguf),
        ("ik_llama.cpp", args.ik_llama, IK_LLAMA, args.ik_gguf or args.gguf),
    ]
    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}\n\n{HEADER}")
    with exit_on_failure():
        for case in (CASES[name] for name in args.cases or CASES):
            ours = partial(time_mila, args.mila, args.model, args.gguf, case, args.threads)
            peers: dict[str, Callable[[], Rates]] = {
                " ".join([name, *flags]): partial(time_peer, folder, flags, files, case, args.threads)
                for name, folder, settings, files in programs
                for flags in settings
                if folder
            }
            print(row(case, ours, peers, args.rounds), flush=True)


if __name__ == "__main__":
    main()
