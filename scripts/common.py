"""Running mila from a script, and reporting what was found. Needs only the standard library."""

import argparse
import json
import os
import platform
import random
import re
import shlex
import shutil
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parent.parent


class CheckError(Exception):
    """A command failed, or its result is not the expected one."""


@dataclass(frozen=True)
class Finished:
    """A process that ended successfully."""

    stdout: str
    seconds: float
    peak_bytes: int

    def json(self) -> Any:
        return json.loads(self.stdout)


def run(*command: object) -> Finished:
    """Runs a command to its end. Its standard error is ours.

    Linux counts the parent's memory at the fork towards the child's peak, so a script that reports
    `peak_bytes` must not import anything large.
    """
    words = [str(word) for word in command]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    require(process.returncode == 0, f"`{shlex.join(words)}` ended with status {process.returncode}")
    return Finished(stdout, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


class Mila:
    """The mila command: `mila("inspect", "quickstart")` runs it with `--json`."""

    def __init__(self, binary: str) -> None:
        found = shutil.which(binary)
        if found is None:
            raise argparse.ArgumentTypeError(f"no program at {binary}; run `cargo build --release`")
        self.binary = found

    def __call__(self, *arguments: object) -> Finished:
        return run(self.binary, *arguments, "--json")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser whose `--mila` option gives a `Mila`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--mila",
        type=Mila,
        default=str(ROOT / "target/release/mila"),
        metavar="PATH",
        help="the binary (default: target/release/mila)",
    )
    return parser


def positive(text: str) -> int:
    """An argument that is a whole number above zero."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return run("sysctl", "-n", "machdep.cpu.brand_string").stdout.strip()
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Turns a failed check or a missing file into a message and status 1."""
    try:
        yield
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")


def write_random_ids(path: Path, vocab: int, count: int) -> None:
    """A .bin file of u16 ids, the same on every call."""
    path.write_bytes(struct.pack(f"<{count}H", *random.Random(0).choices(range(vocab), k=count)))


@dataclass(frozen=True)
class Loss:
    """transformers' mean loss on a text, over `tokens` predictions in windows of `sequence`."""

    mean: float
    tokens: int
    sequence: int


def compare_loss(mila: Mila, model: str | Path, text: str, theirs: Loss, tolerance: float) -> str:
    """Requires `mila eval MODEL` to agree on `text`, and says how closely it does."""
    with TemporaryDirectory() as folder:
        data = Path(folder, "text.txt")
        data.write_bytes(text.encode())
        ours = mila("eval", model, "--data", data, "--sequence", theirs.sequence, "--weights", "f32").json()
    tokens = theirs.tokens
    require(ours["tokens"] == tokens, f"mila predicts {ours['tokens']} tokens and transformers {tokens}")
    summary = f"loss {ours['loss']:.6f} against transformers' {theirs.mean:.6f} over {tokens} tokens"
    require(abs(ours["loss"] - theirs.mean) <= tolerance, f"{summary}, which is not within {tolerance:g}")
    return summary


def check_all(names: Iterable[str], check: Callable[[str], str]) -> NoReturn:
    """Prints the outcome of `check` for every name, then exits, with status 1 if any of them failed."""
    failed = False
    for name in names:
        try:
            print(f"ok    {name}: {check(name)}", flush=True)
        except Exception as error:
            failed = True
            print(f"FAIL  {name}: {error if isinstance(error, CheckError) else repr(error)}", flush=True)
    sys.exit(1 if failed else 0)
