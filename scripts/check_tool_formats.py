"""Checks tool calls in `mila serve` against the real chat templates that TRL ships, and transformers.

SmolLM2-135M-Instruct is served under each template, and is made to call a tool. What it writes must be how
the template shows that call, and the prompt with the call and its result must be transformers' own.
"""

import json
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import trl
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from common import Mila, argument_parser, check_all, require
from served import Server

TEMPLATES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_5_nothink",
    "lfm2_v2",
    "lfm2_2_5",
    "llama3_1",
    "llama3_2",
    "mistral_7b_v0_3",
    "mistral_nemo",
    "mistral_medium_3_5",
]
PROPERTIES = {"city": {"enum": ["Oslo", "Rome"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "The weather.", "parameters": PARAMETERS},
    }
]


def check(mila: Mila, name: str, folder: Path) -> str:
    template = Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    question = {"role": "user", "content": "Will it rain in Rome?"}
    with closing(Server(mila, str(folder), "--weights", "int8")) as server:
        named = {"type": "function", "function": {"name": "forecast"}}
        # This model would never close a reasoning that a template opens.
        options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
        answer = server.chat(
            question["content"], tool_choice=named, logprobs=True, max_tokens=99, extra_body=options
        )
        choice = answer.choices[0]
        (call,) = choice.message.to_dict()["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "name": "forecast", "content": "No rain."}
        messages: list[Any] = [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        tokens = server.post("/tokenize", {"messages": messages} | options)["tokens"]
        ours = server.post("/detokenize", {"tokens": tokens})["prompt"]

    call["function"] = {"name": "forecast", "arguments": json.loads(call["function"]["arguments"])}
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools=TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    require(ours == theirs, f"the prompt is {ours!r}, and transformers' is {theirs!r}")
    written = "".join(token.token for token in choice.logprobs.content).split("</think>")[-1].lstrip()
    # Python's strings have either quote, and Mistral's templates add the id that the server gave.
    shown = theirs.replace("'", '"').replace(f', "id": "{call["id"]}"', "")
    require(written in shown, f"the model wrote {written!r}, which is not in {shown!r}")
    return repr(written)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    with TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file).symlink_to(source / file)
        check_all(TEMPLATES, lambda name: check(args.mila, name, Path(folder)))


if __name__ == "__main__":
    main()
