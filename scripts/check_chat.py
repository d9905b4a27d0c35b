"""Holds a conversation with `mila chat`, and requires each prompt to be that of `apply_chat_template`."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from common import Mila, argument_parser, check_all, require

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
QUESTIONS = ["What is the capital of France?", 'And which river runs through it? Say "café" 😸.', "Thanks!"]


def check(mila: Mila, model: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        chat = [mila.binary, "chat", model, "--log", str(log), "--weights", "int8", "--temperature", "0"]
        for system in [[], ["--system", "Answer in one sentence."]]:
            lines = "\n".join(QUESTIONS).encode()
            subprocess.run([*chat, "--max-tokens", "48", *system], input=lines, check=True)
        turns = [json.loads(line) for line in log.read_bytes().splitlines()]
    require(len(turns) == 2 * len(QUESTIONS), f"the log has {len(turns)} turns")
    for turn in turns:
        messages = turn["messages"][:-1]
        ours = turn["prompt_ids"]
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        require(ours == theirs, f"{tokenizer.decode(ours)!r} is not {tokenizer.decode(theirs)!r}")
    reused = sum(turn["reused"] for turn in turns)
    tokens = sum(len(turn["prompt_ids"]) for turn in turns)
    return f"{len(turns)} prompts are equal; {reused} of their {tokens} tokens came from the prefix cache"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=" ".join(MODELS))
    args = parser.parse_args()
    check_all(args.models, lambda model: check(args.mila, model))


if __name__ == "__main__":
    main()
