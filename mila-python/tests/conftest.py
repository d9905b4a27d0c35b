"""These tests are of the installed wheel. Its `mila` command is what the package is compared with."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mila

COMMAND = Path(sys.executable).with_name("mila")
CONFIG = {
    "model": {"width": 16, "layers": 2, "context": 96, "block": {"attention": {"heads": 2}}},
    "tokenizer": "byte",
    "train": {"steps": 12, "batch": 2, "sequence": 48, "eval_every": 4, "optimizer": {"lr": 0.02}},
}
RECORDS = [{"question": f"{a} + {b}?", "answer": str(a + b)} for a in range(6) for b in range(5)]


@pytest.fixture(autouse=True, scope="session")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MILA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DEV", "cpu")
        yield


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell starts a job in the background with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with `tiny.json` and `sums.jsonl`."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.json").write_text(json.dumps(CONFIG))
    Path("sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))


@pytest.fixture(scope="session")
def run(tmp_path_factory, cache):
    return mila.train(CONFIG, data=RECORDS, out=tmp_path_factory.mktemp("runs") / "sums", progress=False)


@pytest.fixture
def model(run):
    return run.model


def command(*arguments):
    """The JSON lines that the command prints."""
    done = subprocess.run([COMMAND, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()
