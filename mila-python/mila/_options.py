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
    schema: Mapping[str, Any] | str | type
    """What the text must fit: a JSON Schema, as a dict or as JSON, or a Pydantic model."""
    pattern: str
    """A regular expression that must match the whole text."""
    choices: Sequence[str]
    """The only texts that may be written."""


def path(given: Path) -> str:
    """A path with its `~` expanded, as a shell would have done for the command."""
    # pathlib would also drop the `./` that tells a folder from a hub name.
    return os.path.expanduser(given)  # noqa: PTH111


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return path(value)
    if isinstance(value, Mapping):
        return dict(value)
    # These are NumPy's arrays and numbers, and pandas's columns.
    if hasattr(value, "tolist"):
        return value.tolist()
    kind = type(value).__name__
    raise TypeError(f"mila can't take a value of type {kind}; give a string, a number, a list or a dict")


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False).encode().decode()
    except UnicodeEncodeError as error:
        raise Error(
            f"a text has half of a character, {error.object[error.start]!r}; mend or remove it"
        ) from None
    except ValueError as error:
        raise Error(f"an option has a value that JSON can't hold, such as NaN: {error}") from None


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
    if "schema" in options:
        options["schema"] = _json_schema(options["schema"])
    return to_json(options)


def _json_schema(given: Any) -> Any:
    if isinstance(given, str):
        try:
            return json.loads(given)
        except ValueError as error:
            raise Error(f"`schema` is not valid JSON: {error}") from None
    if not hasattr(given, "model_json_schema"):
        return given
    # A Pydantic model would drop the keys that it does not have, so the model need not write any.
    schema = given.model_json_schema()
    for part in [schema, *schema.get("$defs", {}).values()]:
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def checked_messages(messages: Iterable[Message]) -> list[Message]:
    checked: list[Message] = []
    for message in messages:
        # A table gives each message every key that any of them has.
        is_dict = isinstance(message, Mapping)
        filled = {key: value for key, value in message.items() if value is not None} if is_dict else {}
        if filled.keys() != {"role", "content"}:
            raise Error(f"a message must be a dict with just a `role` and a `content`, not {message!r:.100}")
        checked.append(filled)
    return checked


def refuse_table(prompts: object) -> None:
    """A frame iterates over its column names, which would be taken for prompts."""
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise TypeError(
            "a table is no prompt; give one of its columns to `generate`, or use `generate_table`"
        )


def tagged(prompt: Prompt) -> dict[str, Any]:
    """A prompt under the name of its kind."""
    if isinstance(prompt, str):
        return {"text": prompt}
    refuse_table(prompt)
    is_list = isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | bytes)
    items: list[Any] = list(prompt) if is_list else [None]
    if items and isinstance(items[0], Mapping):
        return {"messages": checked_messages(items)}
    if all(hasattr(item, "__index__") for item in items):
        return {"ids": items}
    raise TypeError(
        f"a prompt must be a string, a list of ids or a list of messages, not {prompt!r:.100}; "
        "`generate` takes a list of prompts"
    )
