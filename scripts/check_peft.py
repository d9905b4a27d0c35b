"""Checks that LoRA lowers a model's held-out loss, and that PEFT computes the same with the exported adapter.

A family's name stands for its tiny model in tests/fixtures, which learns a few ids with adapters on fused
layers, on slices of them and on the head. Any other model learns a made-up instruction set.
"""

import json
import struct
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, logging

import make_instructions
from common import ROOT, Mila, argument_parser, check_all, positive, require

MODELS = ["gpt2", "llama", "qwen3", "mixtral", "HuggingFaceTB/SmolLM2-135M"]
PROMPT = [1, 5, 9, 2]
TOLERANCE = 2e-4

logging.disable_progress_bar()


def compare_logits(mila: Mila, base: str, run: Path) -> str:
    """Compares the log-probabilities of tokens that a high temperature picks from all over the vocabulary."""
    adapter = run.with_name("adapter")
    prompt = ",".join(map(str, PROMPT))
    mila("export", run, "--format", "peft", "--out", adapter)
    sampling = ["--max-tokens", 28, "--temperature", 2, "--seed", 1, "--ignore-eos", "--weights", "f32"]
    ours = mila("generate", run, "--prompt-ids", prompt, *sampling).json()

    # The default kernel for experts refuses sizes that are not multiples of 16 bytes.
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    tuned = PeftModel.from_pretrained(model, adapter).eval()
    ids = torch.tensor(PROMPT + ours["ids"])

    def gap() -> float:
        with torch.no_grad():
            logits = tuned(ids[None, :-1], use_cache=False).logits[0, len(PROMPT) - 1 :]
        theirs = logits.log_softmax(-1).gather(1, ids[len(PROMPT) :, None])[:, 0]
        return float((theirs - torch.tensor(ours["logprobs"])).abs().max())

    with tuned.disable_adapter():
        without = gap()
    summary = (
        f"PEFT's log-probabilities are within {gap():.1e} of mila's, and {without:.1e} without the adapter"
    )
    require(gap() <= TOLERANCE < without / 100, summary)
    return summary


def check(mila: Mila, steps: int, name: str) -> str:
    with TemporaryDirectory() as folder:
        fixture = ROOT / "tests/fixtures/hf" / name
        run = Path(folder, "run")
        settings: dict[str, object] = {"train.steps": steps, "data.validation": 0}
        if fixture.is_dir():
            base = str(fixture)
            train = Path(folder, "ids.bin")
            train.write_bytes(struct.pack("<400H", *(at * at % 7 for at in range(400))))
            held_out = train
            settings |= {"train.sequence": 16, "train.optimizer.lr": 0.01, "model.quantization": {}}
            settings["model.lora.targets"] = ["0.*_proj", "1.attention.qkv", "1.*.v_proj", "head"]
        else:
            base = name
            (train, held_out) = make_instructions.write(Path(folder))
        changes = [
            word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")
        ]
        trained = mila("train", "smollm2-lora", "--init", base, "--data", train, "--out", run, *changes)
        window = ["--data", held_out, "--sequence", settings.get("train.sequence", 256)]
        before, after = (mila("eval", model, *window).json()["loss"] for model in (base, run))
        summary = f"loss from {before:.3f} to {after:.3f} in {trained.json()['elapsed_s']:.0f} s"
        require(after < before, summary)
        return f"{summary}; {compare_logits(mila, base, run)}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "models", nargs="*", default=MODELS, metavar="MODEL", help=f"default: {' '.join(MODELS)}"
    )
    parser.add_argument("--steps", type=positive, default=12, help="training steps (default: 12)")
    args = parser.parse_args()
    check_all(args.models, partial(check, args.mila, args.steps))


if __name__ == "__main__":
    main()
