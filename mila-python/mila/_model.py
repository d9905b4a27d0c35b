"""A model, and all that is done with one but training."""

import json
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import Unpack

from mila import _native
from mila._call import Call, logger
from mila._chat import Chat
from mila._data import Data
from mila._options import (
    Message,
    Path,
    Prompt,
    Sampling,
    as_list,
    changes,
    path,
    refuse_table,
    sampling_json,
    tagged,
    to_json,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Completion:
    """The new tokens of one prompt. It prints as its text."""

    text: str
    finish: str
    """Why it ended: `eos`, `stop`, `length` or `context`. With `eos`, it fits any constraint."""
    ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    """The log-probability of each token, under the raw logits."""
    alternatives: list[list[dict[str, Any]]] = field(default_factory=list, repr=False)
    """The `id` and the `logprob` of the likeliest tokens at each position, if they were asked for."""
    prompt_logprobs: list[float] = field(default_factory=list, repr=False)
    """The log-probability of each prompt token after the first, if `prompt_logprobs` asked for them."""

    def __str__(self) -> str:
        return self.text


def _reading(call: Call, data: Data, field: str | None, set: Mapping[str, Any] | None) -> dict[str, Any]:
    return {
        "sources": call.spool.sources(data, "data"),
        "field": field,
        "set": changes(set),
    }


class LanguageModel:
    """A model with its tokenizer, from `mila.load` or `mila.train`. Several threads may use it at once."""

    def __init__(self, source: str, native: _native.Model) -> None:
        self.source = source
        """The folder, file or hub name that it was loaded from."""
        self._native = native

    def __repr__(self) -> str:
        return f"<mila.LanguageModel {self.source!r}>"

    @property
    def config(self) -> dict[str, Any]:
        """Its architecture, as the `model` section of a config."""
        return dict(json.loads(self._native.config()))

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that the model is given for a prompt, with any token that it expects before one."""
        return self._native.encode(to_json(tagged(prompt)))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of token ids."""
        return self._native.decode(to_json(list(ids)))

    def complete(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> str:
        """The text that follows a prompt, or that answers a list of messages."""
        (completion,) = self._generate([prompt], sampling)
        if completion.finish != "eos" and any(sampling.get(key) for key in ["schema", "pattern", "choices"]):
            logger.warning("the text was cut short (%s), so it may not fit its constraint", completion.finish)
        return completion.text

    @overload
    def generate(self, prompts: Prompt, **sampling: Unpack[Sampling]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[Prompt], **sampling: Unpack[Sampling]) -> list[Completion]: ...
    def generate(self, prompts: Any, **sampling: Unpack[Sampling]) -> Completion | list[Completion]:
        """The completion of a prompt, or those of a list of prompts, which run as one batch.

        With a `seed`, each gets the tokens that it would get alone. Without one, equal prompts get
        different texts.
        """
        refuse_table(prompts)
        is_one = isinstance(prompts, str | Mapping | bytes) or not isinstance(prompts, Iterable)
        if not is_one:
            prompts = list(prompts)
            is_one = bool(prompts) and (
                isinstance(prompts[0], Mapping)
                or (hasattr(prompts[0], "__index__") and not isinstance(prompts[0], Iterable))
            )
        return self._generate([prompts], sampling)[0] if is_one else self._generate(prompts, sampling)

    def _generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Completion]:
        completions = self._native.generate(to_json(list(map(tagged, prompts))), sampling_json(sampling))
        return [Completion(**each) for each in json.loads(completions)]

    def stream(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> Iterator[str]:
        """Like `complete`, in pieces as they are generated. No more is computed than is read."""
        stream = self._native.stream(to_json(tagged(prompt)), sampling_json(sampling))
        return (text for text in iter(stream.step, None) if text)

    def generate_table(
        self,
        data: Data,
        *,
        field: str | None = None,
        set: Mapping[str, Any] | None = None,
        progress: bool = True,
        **sampling: Unpack[Sampling],
    ) -> list[dict[str, Any]]:
        """Each record of `data`, with the model's `text` for it, as `mila generate --prompts` gives them.

        The records are read as the model's run read its own, unless `field` or `set` says otherwise.
        """
        with Call(progress) as call:
            reading = to_json(_reading(call, data, field, set))
            records = self._native.generate_table(reading, sampling_json(sampling), call.on_event)
        return [json.loads(record) for record in records]

    def chat(self, *, system: str | None = None, messages: Iterable[Message] = ()) -> Chat:
        """Starts a conversation, with any `system` message and then any earlier `messages`."""
        chat = Chat(self._native.chat())
        chat.messages = [*([] if system is None else [{"role": "system", "content": system}]), *messages]
        return chat

    def evaluate(
        self,
        data: Data,
        *,
        generate: bool = False,
        match: str | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        against: "LanguageModel | None" = None,
        sequence: int | None = None,
        wrong: Path | None = None,
        field: str | None = None,
        set: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Scores the model, and gives what `mila eval --json` prints.

        Text and records get their `loss`, and records with `choices` their `accuracy`.

        Args:
            data: A path, a list of dicts, a pandas frame or a `datasets` data set.
            generate: Gives the `accuracy` of the model's greedy answers, in place of its loss.
            match: What is compared of an answer: `whole`, `number` or a regular expression.
            max_tokens: The most tokens of an answer.
            stop: An answer ends before any of these.
            against: Another model, to give the `kl` from and the `top1_agreement` with.
            sequence: The tokens of each window of a text.
            wrong: A new file for the records that are answered wrongly, as JSON Lines.
            field: The key of the records to read.
            set: Changes to how they are read, such as `{"data.too_long": "skip"}`.
            progress: Whether to show progress bars.
        """
        if against is not None and not isinstance(against, LanguageModel):
            raise TypeError("`against` must be a model from `mila.load`")
        with Call(progress) as call:
            answers = {"generate": generate, "match": match, "max_tokens": max_tokens, "stop": as_list(stop)}
            request = {
                "data": _reading(call, data, field, set),
                "sequence": sequence,
                "wrong": wrong and path(wrong),
            } | answers
            other = None if against is None else against._native
            return dict(json.loads(self._native.evaluate(to_json(request), other, call.on_event)))

    def quantize(
        self,
        out: Path,
        *,
        weights: str | None = None,
        data: Data | None = None,
        tokens: int | None = None,
        distill_epochs: int | None = None,
        seed: int | None = None,
        field: str | None = None,
        set: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Writes the model with calibrated weights of a few bits, and gives their `weight_bytes` and `kl`.

        Args:
            out: A new or empty folder, or a new file whose name ends in `.gguf`.
            weights: From `int2` to `int8`. The default is `int4`.
            data: Text or records like those that the model will see. By default it samples its own.
            tokens: About the tokens to calibrate on. The default is 16,384.
            distill_epochs: The passes that distil the original into the rounded model. The default is none.
            seed: Decides the text that is sampled.
            field: As in `evaluate`.
            set: As in `evaluate`.
            progress: Whether to show progress bars.
        """
        with Call(progress) as call:
            reading = {"sources": [], "set": []} if data is None else _reading(call, data, field, set)
            options = {"weights": weights, "tokens": tokens, "distill_epochs": distill_epochs, "seed": seed}
            request = {"out": path(out), "data": reading} | options
            return dict(json.loads(self._native.quantize(to_json(request), call.on_event)))

    def export(
        self,
        out: Path,
        *,
        format: Literal["hf", "gguf", "peft", "mila"] | None = None,
        weights: str | None = None,
    ) -> dict[str, Any]:
        """Writes the model for another program, and gives its `model_type` and its `weight_bytes`.

        Args:
            out: A new or empty folder, or for GGUF a new file.
            format: The default is `gguf` if `out` ends in `.gguf`, and otherwise `hf`, for transformers.
                Adapters are merged, except by `peft`, which writes them alone.
            weights: `f32`, `bf16`, `f16`, `int8` or `int4`. The default keeps the model's values.
        """
        with Call(progress=False) as call:
            request = {"out": path(out), "format": format, "weights": weights}
            return dict(json.loads(self._native.export(to_json(request), call.on_event)))

    def logits(self, prompt: Prompt) -> "NDArray[Any]":
        """The logits after each token of a prompt, as `[tokens, vocab]`."""
        return self._forward(prompt, [])["logits"]

    def capture(self, prompt: Prompt, patterns: str | Sequence[str]) -> "dict[str, NDArray[Any]]":
        """A prompt's activations by name, each with a row for each token.

        A pattern is a module's name, in which `*` is any text, as in `blocks.*.mlp`.
        """
        return self._forward(prompt, as_list(patterns)) if patterns else {}

    def _forward(self, prompt: Prompt, patterns: list[str]) -> "dict[str, NDArray[Any]]":
        arrays = self._native.forward(to_json(tagged(prompt)), patterns)
        return {name: array.reshape(-1, array.shape[-1]) for name, array in arrays}

    def parameter_names(self) -> list[str]:
        """The names of its weights. One that is shared is listed once."""
        return self._native.parameter_names()

    def get_parameter(self, name: str) -> "NDArray[Any]":
        """A copy of one weight. Those of 16 bits or fewer come as float32."""
        return self._native.parameter(name)

    def state_dict(self) -> "dict[str, NDArray[Any]]":
        """A copy of every weight, by name."""
        return {name: self.get_parameter(name) for name in self.parameter_names()}


def load(
    source: Path,
    *,
    weights: str | None = None,
    cache: str | None = None,
    draft: Path | None = None,
    draft_tokens: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> LanguageModel:
    """Opens a model.

    Args:
        source: A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name.
        weights: Holds the weights as `f32`, `bf16`, `f16`, `int8` or `int4`, not as they are stored.
        cache: Holds the KV cache as `f32`, `f16` or `bf16`.
        draft: A smaller model with the same tokenizer, for speculative decoding.
        draft_tokens: The most guesses that a step verifies. 0 turns guessing off.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if one opens.
        threads: The CPU's threads. The default is one for each core.
        progress: Whether to show a download's progress.
    """
    decoding = {
        "weights": weights,
        "cache": cache,
        "draft": draft and path(draft),
        "draft_tokens": draft_tokens,
    }
    source = path(source)
    request = {"source": source, "device": device, "threads": threads} | decoding
    with Call(progress) as call:
        native = _native.Model(to_json(request), call.on_event)
    # A later change of the current folder must not change what this names.
    place = pathlib.Path(source)
    is_local = place.exists() or (place.name == "best" and place.with_name("checkpoints").exists())
    return LanguageModel(str(place.absolute()) if is_local else source, native)
