"""Training."""

import json
import pathlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mila import _native
from mila._call import Call
from mila._data import Data
from mila._model import LanguageModel, load
from mila._options import Path, changes, path, to_json


class StopTraining(Exception):
    """A callback raises this to make `train` save, stop and return."""


@dataclass(frozen=True)
class Trained:
    """A run that has ended, or has stopped where it was asked to."""

    model: LanguageModel
    """The model as it was saved."""
    folder: pathlib.Path
    """The run folder."""
    best: pathlib.Path | None
    """The checkpoint that validated best, if one was kept."""
    steps: int
    """The steps done in all."""
    val_loss: float | None
    """The loss on the validation data, if there is any and the run was not interrupted."""
    parameters: int
    elapsed_s: float
    """The seconds of training in all."""
    interrupted: bool
    """Whether a callback stopped it with `StopTraining`."""
    stopped_early: bool
    """Whether `train.early_stop` ended it."""


def train(
    config: Path | Mapping[str, Any],
    *,
    data: Data | None = None,
    validation: Data | float | None = None,
    init: Path | LanguageModel | None = None,
    out: Path | None = None,
    set: Mapping[str, Any] | None = None,
    resume: bool = False,
    stop_after: int | None = None,
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
    device: str | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Trained:
    """Trains or fine-tunes a model, and writes its run folder, as `mila train` does.

    On Ctrl-C, SIGTERM or an exception in a callback, the run ends its step and saves before that is
    raised. The same call with `resume=True` then carries on, to the same bits.

    Args:
        config: A recipe's name, such as `smollm2-lora`, the path of a JSON config, or a config as a dict.
        data: In place of the config's: a path, a list of dicts, a pandas frame or a `datasets` data set.
        validation: The share of `data` to hold out, 0 for none, or other data.
        init: A model to fine-tune, as `mila.load` takes it. Of a loaded model, its `source` is taken.
        out: The run folder. The default is a fresh one under `runs/`.
        set: Changes to the config by dotted key, such as `{"train.epochs": 3}`.
        resume: Whether to carry on from the latest checkpoint in `out`, or to start if there is none.
        stop_after: A step at which to save and stop, with the schedule unchanged.
        callbacks: Each is called with every line of `metrics.jsonl`: its `step`, `loss`, `lr` and more.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if one opens.
        threads: The CPU's threads. The results do not depend on it.
        progress: Whether to show progress bars.
    """
    callbacks = list(callbacks)
    for callback in callbacks:
        if not callable(callback):
            raise TypeError(f"a callback must be a function, not {callback!r:.100}")
    with Call(progress, callbacks) as call:
        sources: dict[str, Any] = {}
        if data is not None:
            sources["data.train"] = call.spool.sources(data, "data")
        if isinstance(validation, float | int):
            sources["data.validation"] = validation
        elif validation is not None:
            sources["data.validation"] = call.spool.sources(validation, "validation")
        request = {
            "config": config if isinstance(config, Mapping) else path(config),
            "set": changes(set) + changes(sources),
            "init": init.source if isinstance(init, LanguageModel) else init and path(init),
            "out": out and path(out),
            "resume": resume,
            "stop_after": stop_after,
            "device": device,
            "threads": threads,
            "has_callbacks": bool(callbacks),
        }
        text, raised = _native.train(to_json(request), call.on_event)
        summary = json.loads(text)
        if raised is not None and not isinstance(raised, StopTraining):
            call.note(f"stopped after step {summary['steps']}, and saved")
            raise raised
    folder = summary.pop("folder")
    best = summary.pop("best")
    model = load(folder, device=device, threads=threads)
    return Trained(model=model, folder=pathlib.Path(folder), best=best and pathlib.Path(best), **summary)
