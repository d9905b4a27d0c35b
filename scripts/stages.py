"""Running a check in stages on a host that lends only minutes at a time. Needs only the standard library.

Output is shown and logged as it comes, each stage's outcome is saved when it ends, and no child outlives its
command.
"""

import ctypes
import json
import os
import selectors
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common import CheckError, require

PR_SET_PDEATHSIG = 1


class OutOfTime(Exception):
    """The stage has used its time. Unlike a failed command, this ends it whatever it was trying."""


@dataclass(frozen=True)
class Stage:
    """`check` gives a summary, or raises. It is stopped after `seconds`."""

    check: Callable[[], str]
    seconds: float


@dataclass(frozen=True)
class Output:
    stdout: str
    stderr: str


# Each command runs under this shell, in a process group of its own. SIGTERM makes it end the whole group.
GUARD = ("sh", "-c", 'trap "kill -KILL 0" TERM; "$@" & wait $!', "sh")


def start_group() -> None:
    """Has Linux signal the guard when this script ends, which covers even a SIGKILL."""
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


class Runner:
    """Keeps `log.txt` and `results.json` in a folder. Both grow over several calls."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "log.txt"
        self.results = folder / "results.json"
        self.deadline = 0.0
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)

    def show(self, data: bytes) -> None:
        with self.log.open("ab") as log:
            log.write(data)
        sys.stdout.buffer.write(data)
        sys.stdout.flush()

    def say(self, text: str) -> None:
        self.show(f"{text}\n".encode())

    def run(self, *command: object, quiet: bool = False, **settings: str) -> Output:
        """Runs a command within the stage's time. If `quiet`, its standard output is not shown."""
        words = [str(word) for word in command]
        self.say(f"$ {shlex.join(words)[:300]}")
        with subprocess.Popen(
            [*GUARD, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **settings},
            preexec_fn=start_group,
        ) as process:
            try:
                output = self.follow(process, quiet)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        require(process.returncode == 0, f"`{Path(words[0]).name}` ended with status {process.returncode}")
        return output

    def follow(self, process: subprocess.Popen[bytes], quiet: bool) -> Output:
        """Reads until the process has ended and the pipes are empty. Its children may keep them open."""
        assert process.stdout is not None
        assert process.stderr is not None
        stdout = bytearray()
        stderr = bytearray()
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            while True:
                has_ended = process.poll() is not None
                ready = pipes.select(timeout=0 if has_ended else 0.05)
                if has_ended and not ready:
                    return Output(stdout.decode(errors="replace"), stderr.decode(errors="replace"))
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                for pipe, _ in ready:
                    data = os.read(pipe.fd, 1 << 16)
                    pipe.data.extend(data)
                    if not data:
                        pipes.unregister(pipe.fileobj)
                    elif pipe.data is stderr or not quiet:
                        self.show(data)

    def save(self, name: str, outcome: str, summary: str, seconds: float) -> None:
        results = json.loads(self.results.read_text()) if self.results.exists() else {}
        results[name] = {"outcome": outcome, "summary": summary, "seconds": round(seconds, 1)}
        draft = self.results.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=2) + "\n")
        draft.replace(self.results)

    def run_stage(self, name: str, stage: Stage) -> tuple[bool, str]:
        """Whether it passed, and its line of the report."""
        self.say(f"== {name}, for up to {stage.seconds:.0f} s")
        start = time.monotonic()
        self.deadline = start + stage.seconds
        # This stands if the whole script is killed.
        self.save(name, "interrupted", "", 0)
        try:
            outcome, summary = "ok", stage.check()
        except OutOfTime:
            outcome, summary = "timeout", "it was stopped; the log has its output so far"
        except Exception as error:
            outcome, summary = "failed", str(error) if isinstance(error, CheckError) else repr(error)
        seconds = time.monotonic() - start
        self.save(name, outcome, summary, seconds)
        line = f"{outcome:8}{name} ({seconds:.0f} s): {summary}"
        self.say(line)
        return outcome == "ok", line

    def run_stages(self, stages: dict[str, Stage], seconds: float) -> tuple[bool, list[str]]:
        """Runs stages while they are sure to end in time. Gives whether all passed, and those left."""
        end = time.monotonic() + seconds
        left = list(stages)
        outcomes: list[tuple[bool, str]] = []
        while left and (not outcomes or time.monotonic() + stages[left[0]].seconds <= end):
            name = left.pop(0)
            stage = stages[name]
            outcomes.append(self.run_stage(name, Stage(stage.check, min(stage.seconds, seconds))))
        self.say("\n".join(["== outcomes", *(line for _, line in outcomes)]))
        return all(passed for passed, _ in outcomes), left
