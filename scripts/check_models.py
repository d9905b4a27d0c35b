"""Checks that mila gives transformers' loss and greedy tokens on pretrained models, in f32."""

from functools import partial

from transformers import PreTrainedTokenizerFast

from common import ROOT, Mila, argument_parser, check_all, require
from reference import Reference, compare_loss

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TEXT_CHARACTERS = 2_000
TOLERANCE = 1e-3
PROMPT = "The lighthouse keeper climbed the stairs and"
NEW_TOKENS = 32


def compare_greedy(mila: Mila, model: str, reference: Reference) -> str:
    ours = mila(
        *("generate", model, "--prompt", PROMPT, "--temperature", 0),
        *("--max-tokens", NEW_TOKENS, "--ignore-eos", "--weights", "f32"),
    ).json()
    ids = reference.greedy(PROMPT, NEW_TOKENS)
    require(
        ours["ids"] == ids,
        f"greedy tokens differ\n  mila:         {ours['ids']} {ours['text']!r}"
        f"\n  transformers: {ids} {reference.tokenizer.decode(ids)!r}",
    )
    return f"{NEW_TOKENS} greedy tokens equal"


def check(mila: Mila, model: str) -> str:
    # This reads tokenizer.json as it is. AutoTokenizer rebuilds some, and loses SmolLM2's split at digits.
    reference = Reference(model, PreTrainedTokenizerFast.from_pretrained(model))
    text = (ROOT / "LICENSE-APACHE").read_text(encoding="utf-8")[:TEXT_CHARACTERS]
    loss = compare_loss(mila, model, reference, text, TOLERANCE)
    return f"{loss}; {compare_greedy(mila, model, reference)}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=MODELS,
        metavar="MODEL",
        help=f"a hub name or a Hugging Face folder (default: {' '.join(MODELS)})",
    )
    args = parser.parse_args()
    check_all(args.models, partial(check, args.mila))


if __name__ == "__main__":
    main()
