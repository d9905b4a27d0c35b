"""Checks that costs grow no faster than their jobs, and that input past a limit is refused quickly.

The model has no layers, so that attention plays no part. It prints two Markdown tables, and ends with
status 1 if a check fails. It needs Linux.
"""

import json
import os
import random
import re
import resource
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from common import argument_parser, exit_on_failure, require

# Ten times the input may cost this many times the time or the memory.
MAX_GROWTH = 15
RUNS = 3
MAX_REFUSAL_S = 2
MEMORY_CAP = 1 << 30
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}assistant:"
CONFIG = {
    "model": {"width": 16, "layers": 0, "context": 1 << 20, "embedding": "embedding"},
    "tokenizer": {"type": "bpe", "vocab": 300},
    "data": {"train": ["text.txt"], "validation": 0},
    "train": {"steps": 1, "batch": 1, "sequence": 8},
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    status: int
    stderr: str


class Jobs:
    """Each job takes its size. They run in a folder with `config.json` and the model `run`."""

    def __init__(self, binary: str) -> None:
        self.binary = binary

    def start(
        self, *arguments: str, stdin: str = os.devnull, is_capped: bool = False
    ) -> subprocess.Popen[str]:
        def cap() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

        with Path(stdin).open() as lines:
            return subprocess.Popen(
                [self.binary, "--device=cpu", *arguments],
                stdin=lines,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=cap if is_capped else None,
            )

    def run(self, *arguments: str, stdin: str = os.devnull, is_capped: bool = False) -> Cost:
        started = time.perf_counter()
        with self.start(*arguments, stdin=stdin, is_capped=is_capped) as process:
            assert process.stderr is not None
            stderr = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024, process.returncode, stderr)

    def bpe(self, alphabet: str, size: int) -> Cost:
        draw = random.Random(0)
        weights = [1 / rank for rank in range(1, len(alphabet) + 1)]
        with Path("unspaced.txt").open("w") as text:
            while text.tell() < size:
                text.write("".join(draw.choices(alphabet, weights, k=10_000)))
        return self.run("prepare", "config.json", "--data=unspaced.txt", "--set=tokenizer.vocab=2048")

    def bpe_of_letters(self, size: int) -> Cost:
        return self.bpe("abcdefghijklmnopqrstuvwxyz", size)

    def bpe_of_chinese(self, size: int) -> Cost:
        return self.bpe("\N{FULLWIDTH COMMA}" + "".join(chr(0x4E00 + index) for index in range(3000)), size)

    def unread_stream(self, tokens: int) -> Cost:
        """Streams to a client that never reads. The seconds are the server's CPU time, once it is idle."""
        request = {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": tokens, "ignore_eos": True}
        body = json.dumps(request | {"stream": True})
        with self.start("serve", "run", "--port=0") as server:
            assert server.stderr is not None
            port = next(found[1] for line in server.stderr if (found := re.search(r"0\.1:(\d+)", line)))
            with socket.create_connection(("127.0.0.1", int(port))) as client:
                head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
                client.sendall(f"{head}\r\n\r\n{body}".encode())
                time.sleep(5)
                require(client.recv(12) == b"HTTP/1.1 200", "the server refused the stream")
                server.kill()
                _, _, usage = os.wait4(server.pid, 0)
                server.returncode = 0
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, 0, "")

    def chat(self, turns: int) -> Cost:
        Path("asked").write_text("the cat sat on the mat\n" * turns)
        return self.run("chat", "run", "--max-tokens=8", "--seed=1", stdin="asked")

    def training_chat(self, turns: int) -> Cost:
        turn = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on the mat"}]
        Path("chat.jsonl").write_text(json.dumps({"messages": turn * turns}))
        return self.run("prepare", "config.json", "--init=run", "--data=chat.jsonl")

    def prompts(self, count: int) -> Cost:
        return self.run("generate", "run", "--max-tokens=8", *(f"--prompt=cat {n}" for n in range(count)))


def uncached(job: Callable[[int], Cost], size: int) -> Cost:
    """With an earlier run's tokens in the cache, there would be no work to time."""
    with TemporaryDirectory(dir=Path.cwd()) as cache:
        os.environ["MILA_CACHE"] = cache
        cost = job(size)
    require(cost.status == 0, cost.stderr)
    return cost


def median(costs: Iterable[Cost]) -> Cost:
    return sorted(costs, key=lambda cost: cost.seconds)[RUNS // 2]


def check_growth(jobs: Jobs) -> None:
    table: list[tuple[str, Callable[[int], Cost], int]] = [
        ("a BPE of letters without spaces, bytes", jobs.bpe_of_letters, 100_000),
        ("a BPE of Chinese characters, bytes", jobs.bpe_of_chinese, 10_000_000),
        ("an unread stream of 32 choices with 20 alternatives, tokens", jobs.unread_stream, 4_000),
        ("`chat`, turns", jobs.chat, 1_000),
        ("one training chat, turns", jobs.training_chat, 1_000),
        ("`generate`, prompts", jobs.prompts, 2_000),
    ]
    print("| Job | Size | Seconds | Peak, MB | At ten times: seconds | Peak, MB |\n|---|--:|--:|--:|--:|--:|")
    for name, job, size in table:
        # The sizes take turns, so that a slow spell of the machine falls on both.
        rounds = [(uncached(job, size), uncached(job, 10 * size)) for _ in range(RUNS)]
        usual, large = map(median, zip(*rounds, strict=True))
        cells = " | ".join(f"{cost.seconds:.2f} | {cost.peak_bytes / 1e6:.0f}" for cost in (usual, large))
        print(f"| {name} | {size:,} | {cells} |", flush=True)
        growth = max(large.seconds / usual.seconds, large.peak_bytes / usual.peak_bytes)
        require(growth <= MAX_GROWTH, f"{name}: the cost grew {growth:.0f} times")


def check_limits(jobs: Jobs) -> None:
    template = "run/chat_template.jinja"
    repeat = "{% set n = namespace(x='ab') %}{% for _ in range(999) %}STEP{% endfor %}"
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    nested = "[" * 10**6 + "]" * 10**6
    train = "train config.json"
    # The limit, the command, a part of its message, and a file with its opening and its MiB of spaces.
    table: list[tuple[str, str, str, str, bytes | str, int]] = [
        ("a config", "train big.json", "16 MiB", "big.json", "{", 17),
        ("a tokenizer", "chat run", "256 MiB", "run/tokenizer.json", "{", 257),
        ("a record", f"{train} --data=a.jsonl", "64 MiB", "a.jsonl", '{"text": "', 65),
        ("nesting", f"{train} --data=a.jsonl", "recursion limit", "a.jsonl", '{"text": ' + nested + "}", 0),
        ("a header", "chat run", "100 MB", "run/model.safetensors", struct.pack("<Q", 101 << 20), 101),
        ("a template's steps", "chat run", "steps of work", template, loops, 0),
        ("its text", "chat run", "bytes", template, repeat.replace("STEP", "{% set n.x = n.x ~ n.x %}"), 0),
        ("its nesting", "chat run", "levels", template, repeat.replace("STEP", "{% set n.x = [n.x] %}"), 0),
        ("its source", "chat run", "1 MiB", template, "a", 2),
        ("one of its tags", "chat run", "2000", template, "{{ 1" + " + 1" * 10**5 + " }}", 0),
        ("threads", f"{train} --threads=1000000", "1024", "unused", "", 0),
        ("layers", f"{train} --set=model.layers=16000000", "4096", "unused", "", 0),
        ("memory, for a step", f"{train} --set=train.accumulate=16000000", "out of memory", "unused", "", 0),
        ("memory, for a model", f"{train} --set=model.width=4000000", "out of memory", "unused", "", 0),
        ("memory, for a batch", "serve run --port=0 --batch=16000000", "out of memory", "unused", "", 0),
    ]
    print("\n| Past the limit of | Refused in, seconds | Peak, MB |\n|---|--:|--:|")
    for name, line, cause, file, opening, spaces in table:
        path = Path(file)
        before = path.read_bytes() if path.exists() else b""
        with path.open("wb") as out:
            out.write(opening.encode() if isinstance(opening, str) else opening)
            out.writelines(b" " * (1 << 20) for _ in range(spaces))
        cost = jobs.run(*line.split(), is_capped=True)
        path.write_bytes(before)
        print(f"| {name} | {cost.seconds:.2f} | {cost.peak_bytes / 1e6:.0f} |", flush=True)
        require(cost.status == 1 and cause in cost.stderr, f"{name}: status {cost.status}: {cost.stderr}")
        require(cost.seconds <= MAX_REFUSAL_S, f"{name}: the refusal took too long")


def main() -> None:
    jobs = Jobs(str(Path(argument_parser(__doc__).parse_args().mila.binary).resolve()))
    with exit_on_failure(), TemporaryDirectory() as folder, chdir(folder):
        os.environ["MILA_CACHE"] = str(Path(folder, "cache"))
        Path("text.txt").write_text("the cat sat on the mat, and the dog dug in the fog.\n" * 20)
        Path("config.json").write_text(json.dumps(CONFIG))
        trained = jobs.run("train", "config.json", "--out=run")
        require(trained.status == 0, trained.stderr)
        Path("run/chat_template.jinja").write_text(TEMPLATE)
        check_growth(jobs)
        check_limits(jobs)


if __name__ == "__main__":
    main()
