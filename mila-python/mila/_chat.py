"""A conversation."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from typing_extensions import Unpack

from mila import _native
from mila._options import Message, Sampling, checked_messages, sampling_json, to_json


@dataclass(frozen=True)
class Reply:
    """The model's reply in one turn. It prints as its text."""

    text: str
    finish: str
    """Why it ended: `eos`, `stop`, `length` or `context`."""
    prompt_ids: list[int] = field(repr=False)
    """The token ids of the conversation before it."""
    reused: int = field(repr=False)
    """How many of those were in the KV cache already."""
    forgotten: int = field(repr=False)
    """How many of the oldest messages were dropped to make room in the context."""

    def __str__(self) -> str:
        return self.text


class Chat:
    """A conversation in the model's own chat template, from `LanguageModel.chat`.

    It keeps its KV cache, so a turn computes only what is new.
    """

    def __init__(self, native: _native.Chat) -> None:
        self._native = native

    def say(
        self, text: str, *, on_text: Callable[[str], object] | None = None, **sampling: Unpack[Sampling]
    ) -> Reply:
        """Adds the user's `text` and the model's reply.

        `on_text` gets each piece of the reply as it comes. Ctrl-C ends the reply, and what was said
        of it stays in the conversation.
        """
        return Reply(**json.loads(self._native.say(text, sampling_json(sampling), on_text)))

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation so far. Assign to it to take back a turn, or to start again."""
        return tuple(json.loads(self._native.messages()))

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._native.set_messages(to_json(checked_messages(messages)))
