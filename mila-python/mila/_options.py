"""Prompts and options, and the JSON in which they reach the library."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from mila._native import Error

Path: TypeAlias = str | os.PathLike[str]
Message: TypeAlias = Mapping[str, str]
"""One turn of a chat, with a `role` and a `content`."""
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
"""Text to continue, token ids, or messages for the model's chat template."""


class Sampling(TypedDict, total=False):
    """The keyword arguments that say how tokens are chosen.

    Text and ids have the defaults of `mila generate`: 256 tokens, at a temperature of 1. Messages and
    chats have those of `mila chat`: the model's own, or else 1,024 tokens, a temperature of 0.7 and a
    `top_p` of 0.9.
    """

    max_tokens: int
    """The most new tokens."""
    temperature: float
    """What the logits are divided by. 0 always takes the likeliest token."""
    top_k: int
    """Keeps this many of the likeliest tokens."""
    top_p: float
    """Keeps the fewest tokens whose probabilities add up to this."""
    min_p: float
    """Keeps the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: float
    """Above 1, makes the tokens of the prompt and of the new text less likely."""
    frequency_penalty: float
    """What a token's logit loses for each time that it was generated, from -2 to 2."""
    presence_penalty: float
    """What a token's logit loses once it was generated, from -2 to 2."""
    logit_bias: Mapping[int, float]
    """What is added to the logits of these ids, from -100 to 100."""
    seed: int | None
    """Makes sampling repeatable. The default is a new one each time."""
    stop: str | Sequence[str]
    """The text ends before any of these."""
    end_tokens: Sequence[int]
    """Ids that end the text, besides the model's own."""
    ignore_eos: bool
    """Whether to emit the model's end tokens and carry on."""
    slide: bool
    """Whether to carry on from the latest half of a full context."""
    alternatives: int
    """How many of the likeliest tokens to report at each step, up to 20."""
    prompt_logprobs: bool
    """Whether to give the log-probabilities of the prompt's own tokens."""
    schema: Mapping[str, Any] | type
    """A JSON Schema or a Pydantic model that the text must fit."""
    pattern: str
    """A regular expression that must match the whole text."""
    choices: Sequence[str]
    """The only texts that may be written."""


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    # These are NumPy's arrays and numbers, and pandas's columns.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"mila can't take a value of type {type(value).__name__}; give a string, a number, a list or a dict"
    )


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain, allow_nan=False)


def as_list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def changes(settings: Mapping[str, Any] | None) -> list[str]:
    """Each setting as `--set` takes it."""
    if settings is not None and not isinstance(settings, Mapping):
        raise TypeError('`set` must be a dict, such as {"train.epochs": 3}')
    return [f"{key}={to_json(value)}" for key, value in (settings or {}).items()]


def sampling_json(sampling: Sampling) -> str:
    options: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
    if "stop" in options:
        options["stop"] = as_list(options["stop"])
    if isinstance(options.get("logit_bias"), Mapping):
        options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
    if hasattr(options.get("schema"), "model_json_schema"):
        options["schema"] = options["schema"].model_json_schema()
    return to_json(options)


def checked_messages(messages: Iterable[Message]) -> list[Message]:
    messages = list(messages)
    for message in messages:
        if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
            raise Error(f"a message must be a dict with just a `role` and a `content`, not {message!r:.100}")
    return messages


def tagged(prompt: Prompt) -> dict[str, Any]:
    """A prompt under the name of its kind."""
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
        raise TypeError(
            f"a prompt must be a string, a list of ids or a list of messages, not {prompt!r:.100}"
        )
    items: list[Any] = list(prompt)
    return (
        {"messages": checked_messages(items)} if items and isinstance(items[0], Mapping) else {"ids": items}
    )
