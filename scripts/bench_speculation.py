"""Times decoding with and without speculation, in editing and in free text, and prints a Markdown table.

The sides take turns, and a rate is the median of all rounds. It fails if speculation changes a token.
"""

import statistics
from dataclasses import dataclass
from typing import Any

from common import Mila, argument_parser, available_cores, cpu_name, exit_on_failure, positive, require

LETTER = """\
Dear tenants, the water in the building will be turned off on Tuesday from nine in the morning until \
about noon, while the pipes in the basement are replaced. Please fill a few bottles the night before, \
and do not run your washing machines that morning. When the water comes back it may look brown for a \
minute or two, which is harmless. If you have any questions, or if someone in your home needs water for \
medical reasons, please call the office before Tuesday. Thank you for your patience."""


@dataclass(frozen=True)
class Job:
    request: str
    temperature: float


JOBS = {
    "editing, greedy": Job(
        f'Repeat this letter word for word, but change "Tuesday" to "Friday":\n\n{LETTER}', 0
    ),
    "free text, greedy": Job("Explain how bees make honey.", 0),
    "free text, temperature 0.7": Job("Write a story about a lighthouse keeper.", 0.7),
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="one that chats in ChatML"
    )
    parser.add_argument("--draft", help="also time this draft model")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    parser.add_argument("--rounds", type=positive, default=5, help="runs of each side (default: 5)")
    args = parser.parse_args()
    sides = {"none": ["--draft-tokens", "0"], "prompt look-up": []}
    if args.draft:
        sides["and the draft model"] = ["--draft", args.draft]

    def generate(mila: Mila, job: Job, flags: list[str]) -> dict[str, Any]:
        prompt = f"<|im_start|>user\n{job.request}<|im_end|>\n<|im_start|>assistant\n"
        result: dict[str, Any] = mila(
            *("generate", args.model, "--weights", args.weights, "--prompt", prompt, "--max-tokens", 128),
            *(
                "--temperature",
                job.temperature,
                "--seed",
                1,
                "--threads",
                args.threads,
                "--device",
                "cpu",
                *flags,
            ),
        ).json()
        return result

    print(f"{cpu_name()}; threads: {args.threads}; rounds: {args.rounds}\n")
    print("| Job | Guesses | Right | Tokens/s | Over none |\n|---|---|--:|--:|--:|")
    with exit_on_failure():
        for name, job in JOBS.items():
            rounds = [
                {side: generate(args.mila, job, sides[side]) for side in sides} for _ in range(args.rounds)
            ]
            plain = statistics.median(map(rate, (runs["none"] for runs in rounds)))
            for side, first in rounds[0].items():
                require(first["ids"] == rounds[0]["none"]["ids"], f"{side} changed the text of {name}")
                own = statistics.median(rate(runs[side]) for runs in rounds)
                right = f"{first['accepted']} of {first['guessed']}"
                print(f"| {name} | {side} | {right} | {own:.0f} | {own / plain:.2f} |", flush=True)


def rate(result: dict[str, Any]) -> float:
    """Prefill gives the first token."""
    return float((len(result["ids"]) - 1) / result["decode_s"])


if __name__ == "__main__":
    main()
