"""What surrounds one long call of the library: its data, its progress bars, its notes and its callbacks."""

import json
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from mila._data import Spool, reworded
from mila._native import Error

logger = logging.getLogger("mila")


# What a job scheduler sends to end a job, or to warn of that.
_ENDING = [getattr(signal, name) for name in ["SIGTERM", "SIGUSR1"] if hasattr(signal, name)]


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _new_bar(**options: Any) -> Any:
    with warnings.catch_warnings():
        # In a notebook that lacks ipywidgets, tqdm warns and then draws its bar as text, which works too.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(mininterval=0.1 if is_watched else 5, dynamic_ncols=True, **options)


class Call:
    """A context whose `on_event` takes the library's events."""

    def __init__(self, progress: bool, callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()) -> None:
        self.spool = Spool()
        self._shows_progress = progress
        self._callbacks = callbacks
        self._steps: Any = None
        self._losses: dict[str, str] = {}
        self._task: tuple[str, Any] | None = None

    def __enter__(self) -> "Call":
        # A signal that would end the process at once raises instead, so that a run saves and no file stays.
        is_main = threading.current_thread() is threading.main_thread()
        self._caught = [
            number for number in _ENDING if is_main and signal.getsignal(number) == signal.SIG_DFL
        ]
        for number in self._caught:
            signal.signal(number, _exit)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.spool.close()
        for number in self._caught:
            signal.signal(number, signal.SIG_DFL)
        self._end_task()
        if self._steps is not None:
            self._steps.set_description("training", refresh=False)
            self._steps.close()
        if isinstance(error, Error):
            error.args = (reworded(str(error)),)

    def on_event(self, text: str) -> None:
        event = json.loads(text)
        match event["event"]:
            case "note":
                self.note(event["text"])
            case "progress" if self._shows_progress:
                self._show_task(event["task"], event["unit"], event["done"], event["total"])
            case "start" if self._shows_progress:
                self._end_task()
                self._steps = _new_bar(desc="training", unit="step", initial=event["from"], total=event["to"])
            case "step":
                self._step(json.loads(event["report"]))

    def note(self, text: str) -> None:
        bars = [bar for bar in [self._steps, self._task and self._task[1]] if bar is not None]
        for bar in bars:
            bar.clear()
        logger.warning("%s", reworded(text))

    def _step(self, report: dict[str, Any]) -> None:
        if self._steps is not None:
            self._losses |= {
                key: f"{report[key]:.4f}" for key in ["loss", "val_loss"] if report.get(key) is not None
            }
            self._steps.set_postfix(self._losses, refresh=False)
            self._steps.update(report["step"] - self._steps.n)
        for callback in self._callbacks:
            callback(report)

    def _show_task(self, task: str, unit: str, done: int, total: int) -> None:
        if self._steps is not None:
            # A notebook without widgets can't draw a second bar.
            self._steps.set_description(f"{task} {done / total:.0%}" if done < total else "training")
            return
        if self._task is not None and (self._task[0] != task or done == total):
            self._end_task()
        if done == total:
            return
        if self._task is None:
            options = {"unit": unit or "it", "unit_scale": bool(unit), "leave": False}
            self._task = task, _new_bar(desc=task, initial=done, total=total, **options)
        self._task[1].update(done - self._task[1].n)

    def _end_task(self) -> None:
        if self._task is not None:
            self._task[1].close()
            self._task = None
