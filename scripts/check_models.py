"""Checks that mila gives transformers' loss and greedy tokens on pretrained models, in f32.

With `--reference recorded` it takes transformers' results from tests/fixtures/hf/pretrained.json, which
`--reference record` writes, and then needs only the standard library.
"""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

from common import ROOT, Loss, Mila, argument_parser, check_all, compare_loss, require

RECORD = ROOT / "tests/fixtures/hf/pretrained.json"
MODELS = [
    *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    *("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM3-3B"),
]
TEXT_CHARACTERS = 2_000
TOLERANCE = 1e-3
PROMPT = "The lighthouse keeper climbed the stairs and"
NEW_TOKENS = 32


def ask_transformers(model: str, text: str) -> dict[str, Any]:
    import transformers

    from reference import Reference

    # This reads tokenizer.json as it is. AutoTokenizer rebuilds some, and loses SmolLM2's split at digits.
    reference = Reference(model, transformers.PreTrainedTokenizerFast.from_pretrained(model))
    loss = asdict(reference.loss(text))
    greedy = reference.greedy(PROMPT, NEW_TOKENS)
    return {"transformers": transformers.__version__, "loss": loss, "greedy": greedy}


def compare_greedy(mila: Mila, model: str, ids: list[int]) -> str:
    ours = mila(
        *("generate", model, "--prompt", PROMPT, "--temperature", 0),
        *("--max-tokens", NEW_TOKENS, "--ignore-eos", "--weights", "f32"),
    ).json()
    require(ours["ids"] == ids, f"greedy tokens differ\n  mila:         {ours['ids']}\n  transformers: {ids}")
    return f"{NEW_TOKENS} greedy tokens equal"


def check(mila: Mila, reference: str, model: str) -> str:
    text = (ROOT / "LICENSE-APACHE").read_text(encoding="utf-8")[:TEXT_CHARACTERS]
    record = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else {}
    require(reference != "recorded" or model in record, "nothing is recorded; run with `--reference record`")
    theirs = record[model] if reference == "recorded" else ask_transformers(model, text)
    if reference == "record":
        lines = (
            f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in (record | {model: theirs}).items()
        )
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    loss = compare_loss(mila, model, text, Loss(**theirs["loss"]), TOLERANCE)
    return f"{loss}; {compare_greedy(mila, model, theirs['greedy'])}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=MODELS,
        metavar="MODEL",
        help=f"a hub name or a Hugging Face folder (default: {' '.join(MODELS)})",
    )
    parser.add_argument(
        "--reference",
        choices=["live", "record", "recorded"],
        default="live",
        help="where transformers' results come from (default: live)",
    )
    args = parser.parse_args()
    check_all(args.models, partial(check, args.mila, args.reference))


if __name__ == "__main__":
    main()
