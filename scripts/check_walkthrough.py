"""Runs the commands of docs/walkthrough.md as they are typed there, in an empty folder, on made-up tickets.

It requires the tuned and the quantized model to route nine in ten of the held-out tickets rightly, and the
server to answer the page's request with a queue.
"""

import csv
import itertools
import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import ROOT, argument_parser, exit_on_failure, require

PROBLEMS = {
    "billing": ["I was charged twice for {}", "the invoice for {} is wrong", "please refund me for {}"],
    "shipping": ["{} has not arrived yet", "the courier lost {}", "when will {} be delivered?"],
    "repairs": ["{} will not switch on", "{} makes a strange noise", "there is a crack in {}"],
    "sales": ["is there a discount on {}?", "can I order ten more of {}?", "does {} come in blue?"],
}
THINGS = ["the kettle", "my lamp", "the printer", "my headset", "the blender", "our router", "the heater"]
FRAMES = ["{}", "Hello, {}", "Urgent: {}", "Hi, {} Thanks."]
TICKETS = {"tickets.csv": 240, "held-out.csv": 60}
LEAST_ACCURACY = 90


def write_tickets(folder: Path) -> None:
    problems = [(problem, queue) for queue, own in PROBLEMS.items() for problem in own]
    rows = [
        (frame.format(problem.format(thing)), queue)
        for (problem, queue), thing, frame in itertools.product(problems, THINGS, FRAMES)
    ]
    random.Random(0).shuffle(rows)
    numbered = ((number, *row) for number, row in enumerate(rows))
    for name, count in TICKETS.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("id", "body", "queue"), *itertools.islice(numbered, count)])


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL)
    *commands, serve, request = blocks
    with exit_on_failure(), TemporaryDirectory() as name:
        require(len(commands) == 4, f"the page has {len(commands) + 1} commands before its request, not five")
        folder = Path(name)
        write_tickets(folder)
        (folder / "bin").mkdir()
        (folder / "bin/mila").symlink_to(Path(args.mila.binary).resolve())
        environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}

        def start(command: str, stderr: int | None = None) -> subprocess.Popen[str]:
            print(f"$ {command}", end="", flush=True)
            return subprocess.Popen(
                ["sh", "-c", command],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=stderr,
                encoding="utf-8",
                start_new_session=True,
            )

        def run(command: str) -> str:
            began = time.perf_counter()
            process = start(command)
            printed = process.communicate()[0]
            require(process.returncode == 0, f"it ended with status {process.returncode}")
            print(f"{printed.rstrip()}\n({time.perf_counter() - began:.0f} s)\n", flush=True)
            return printed

        scores = re.findall(r"^accuracy ([\d.]+)%", "".join(map(run, commands)), re.MULTILINE)
        require(len(scores) == 2 and min(map(float, scores)) >= LEAST_ACCURACY, f"the scores are {scores}")
        server = start(serve, subprocess.PIPE)
        try:
            assert server.stderr is not None
            # The request goes only to this server, and never to another that has its port.
            require(
                any("http://127.0.0.1" in line and "/v1" in line for line in server.stderr),
                "it did not start",
            )
            answer = json.loads(run(request))["choices"][0]["message"]["content"]
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)
            server.communicate()
        require(answer == "billing", f"the server answered {answer!r}")


if __name__ == "__main__":
    main()
