"""Scores a multiple-choice file with `mila eval` and with lm-evaluation-harness, and compares and times both.

Each record has `query`, `choices` and `gold`, as PIQA does in mosaicml/llm-foundry. Both sides compute in
f32. The harness scores the whole file with each BLAS, since a short trial measures mostly its warm-up, and
the faster counts. Its time leaves out its imports, and mila's is that of the whole command.
"""

import json
from pathlib import Path
from typing import Any

from common import argument_parser, available_cores, cpu_name, exit_on_failure, positive, require
from peers import Torch, torch_settings

# In points of a percent.
TOLERANCE = 0.2


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True, help="the questions, as JSON Lines")
    parser.add_argument("--batch", type=positive, default=16, help="the harness's batch (default: 16)")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="default: all cores")
    args = parser.parse_args()

    def harness(torch: Torch) -> Any:
        options = ("--model", args.model, "--data", args.data, "--threads", args.threads)
        return json.loads(torch("lm_eval_peer.py", *options, "--batch", args.batch).stdout.splitlines()[-1])

    print(f"{cpu_name()}; threads: {args.threads}\n")
    with exit_on_failure():
        ours = args.mila(
            "eval", args.model, "--data", args.data, "--threads", args.threads, "--device", "cpu"
        )
        own = ours.json() | {"seconds": ours.seconds}
        runs = {torch.name: harness(torch) for torch in torch_settings(compiled=False) if not torch.bf16}
        fastest, theirs = min(runs.items(), key=lambda run: run[1]["seconds"])

        print("| | accuracy | accuracy_norm | Seconds | The harness's over it |\n|---|--:|--:|--:|--:|")
        for name, side in [("mila", own), (f"lm-evaluation-harness, {fastest}", theirs)]:
            scores = f"{100 * side['accuracy']:.2f} | {100 * side['accuracy_norm']:.2f}"
            print(
                f"| {name} | {scores} | {side['seconds']:.0f} | {theirs['seconds'] / side['seconds']:.2f} |"
            )
        for key in ["accuracy", "accuracy_norm"]:
            require(100 * abs(own[key] - theirs[key]) <= TOLERANCE, f"the sides differ in {key}")


if __name__ == "__main__":
    main()
