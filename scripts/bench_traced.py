"""Times traced layers beside mila's fused ones and PyTorch eager on this CPU, and prints Markdown tables.

`layers` times an RMSNorm and a SwiGLU MLP, forward and backward. The sides must agree on the mean size of
the output and of the input's gradient. `mnist FILE` times a step of examples/mnist.rs beside the same
network, batch, optimizer, learning rates and clipping in PyTorch.

The sides take turns, each run in a process of its own. A time is the median of all rounds, after a warm-up.
Build mila's side with `cargo build --release --example traced_speed --example mnist`.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import ROOT, available_cores, cpu_name, exit_on_failure, positive, require, run

TURNS = 5
REPEATS = 6
WARM_UP = 2
BATCH = 64
WAYS = {
    "eager": "PyTorch eager",
    "channels-last": "PyTorch eager, channels last",
    "compiled": "PyTorch compiled, channels last",
}
# Without these, glibc gives large blocks back, and PyTorch spends up to half of a step on fresh pages.
KEEP_MEMORY = ["MALLOC_MMAP_THRESHOLD_=4000000000", "MALLOC_TRIM_THRESHOLD_=4000000000"]


def peer(way: str) -> tuple[str, ...]:
    return ("env", *KEEP_MEMORY, sys.executable, *sys.argv, "--peer", way)


def torch_layers(tokens: int, width: int, hidden: int) -> list[dict[str, Any]]:
    import torch
    from torch.nn import functional

    def pattern(scale: float, *shape: int) -> Any:
        indices = torch.arange(torch.Size(shape).numel())
        return (((indices * 37 % 1009).double() / 504 - 1) * scale).float().reshape(shape).requires_grad_()

    gain = pattern(0.1, width)
    up = pattern(0.1, 2 * hidden, width)
    down = pattern(0.1, width, hidden)

    def mlp(x: Any) -> Any:
        gate, value = functional.linear(x, up).chunk(2, -1)
        return functional.linear(functional.silu(gate) * value, down)

    layers = {
        "norm/PyTorch, as a formula": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain,
        "norm/PyTorch, `rms_norm`": lambda x: functional.rms_norm(x, [width], gain, 1e-5),
        "mlp/PyTorch": mlp,
    }
    x = pattern(1.0, 1, tokens, width)
    y_grad = pattern(0.5, 1, tokens, width).detach()
    results = []
    for name, layer in [*layers.items()] * TURNS:
        seconds = []
        for _ in range(REPEATS):
            x.grad = None
            start = time.perf_counter()
            y = layer(x)
            middle = time.perf_counter()
            y.backward(y_grad)
            seconds.append([middle - start, time.perf_counter() - middle])
        results.append(
            {"name": name, "seconds": seconds, "sizes": [t.abs().mean().item() for t in (y, x.grad)]}
        )
    return results


def torch_mnist(path: Path, rates: list[float], way: str) -> dict[str, Any]:
    import numpy
    import torch
    from torch import nn

    rows = torch.from_numpy(numpy.loadtxt(path, delimiter=",", dtype=numpy.float32))
    is_held_out = torch.arange(len(rows)) % 5 == 4
    images = rows[:, :-1].reshape(-1, 1, 28, 28) / 255
    labels = rows[:, -1].long()

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    torch.manual_seed(0)
    network = nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(1568, 10))
    if way != "eager":
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    forward = torch.compile(network) if way == "compiled" else network
    groups = [
        {"params": [p for p in network.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    steps = len(rates)
    training = (~is_held_out).nonzero().flatten()
    epochs = -(-steps * BATCH // len(training))
    order = torch.cat([training[torch.randperm(len(training))] for _ in range(epochs)])
    seconds = []
    for batch, rate in zip(order[: steps * BATCH].split(BATCH), rates, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(forward(images[batch]), labels[batch])
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        is_right = network.eval()(images[is_held_out]).argmax(1) == labels[is_held_out]
    return {"seconds": seconds, "accuracy": is_right.float().mean().item()}


def mila_mnist(example: Path, path: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run(example, path, Path(folder) / "run")
        log = [json.loads(line) for line in (Path(folder) / "run/metrics.jsonl").read_text().splitlines()]
    seconds = [b - a for a, b in itertools.pairwise([0, *(line["elapsed_s"] for line in log)])]
    return {"seconds": seconds, "accuracy": log[-1]["val_accuracy"], "rates": [line["lr"] for line in log]}


def compare_layers(given: argparse.Namespace) -> None:
    sizes = (given.tokens, given.width, given.hidden)
    own = (given.examples / "traced_speed", *sizes, TURNS, given.threads)
    seconds: dict[str, list[list[float]]] = defaultdict(list)
    first_sizes: dict[str, list[float]] = {}
    for command in [own, peer("eager")] * given.rounds:
        for turn in run(*command).json():
            expected = first_sizes.setdefault(turn["name"].split("/")[0], turn["sizes"])
            agrees = all(abs(a / b - 1) < 1e-3 for a, b in zip(turn["sizes"], expected, strict=True))
            require(agrees, f"{turn['name']} gives the sizes {turn['sizes']}, not {expected}")
            seconds[turn["name"]] += turn["seconds"][WARM_UP:]
    medians = {
        name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in seconds.items()
    }
    print("{} tokens, width {}, hidden {}".format(*sizes), f"on {given.threads} threads of {cpu_name()}\n")
    print(
        "| Layer | Side | Forward, ms | Times fused | Backward, ms | Times fused |\n|---|---|--:|--:|--:|--:|"
    )
    for name in sorted(seconds, key=lambda name: not name.startswith("norm")):
        layer, side = name.split("/")
        pairs = zip(medians[name], medians[f"{layer}/fused"], strict=True)
        cells = [f"{1e3 * median:.2f} | {median / fused:.2f}" for median, fused in pairs]
        print(f"| {layer} | {side} | {' | '.join(cells)} |")


def compare_mnist(given: argparse.Namespace) -> None:
    require(given.threads == available_cores(), "the example uses every core; limit them with `taskset`")
    results = defaultdict(list)
    for _ in range(given.rounds):
        results["mila"].append(mila_mnist(given.examples / "mnist", given.file))
        rates = json.dumps(results["mila"][0]["rates"])
        for way, name in WAYS.items():
            results[name].append(run(*peer(way), "--rates", rates).json())
    medians = {
        name: statistics.median(step for own in rounds for step in own["seconds"][WARM_UP:])
        for name, rounds in results.items()
    }
    print(f"Batches of {BATCH} on {given.threads} threads of {cpu_name()}\n")
    print("| Side | A step, ms | Times mila's | Held out, right |\n|---|--:|--:|--:|")
    for name, median in medians.items():
        ratio = median / medians["mila"]
        print(f"| {name} | {1e3 * median:.2f} | {ratio:.2f} | {results[name][0]['accuracy']:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["layers", "mnist"])
    parser.add_argument("file", type=Path, nargs="?", help="the digits, for `mnist`")
    parser.add_argument("--examples", type=Path, default=ROOT / "target/release/examples")
    parser.add_argument("--tokens", type=positive, default=2048)
    parser.add_argument("--width", type=positive, default=576)
    parser.add_argument("--hidden", type=positive, default=1536)
    parser.add_argument("--threads", type=positive, default=available_cores())
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--peer", choices=list(WAYS), help="run only this side, and print JSON")
    parser.add_argument(
        "--rates", type=json.loads, help="with `--peer`, the learning rate of each step of `mnist`"
    )
    given = parser.parse_args()
    if given.job == "mnist" and not given.file:
        parser.error("`mnist` needs the file of digits")
    if given.peer:
        import torch

        torch.set_num_threads(given.threads)
        if given.job == "layers":
            print(json.dumps(torch_layers(given.tokens, given.width, given.hidden)))
        else:
            print(json.dumps(torch_mnist(given.file, given.rates, given.peer)))
        return
    with exit_on_failure():
        example = given.examples / ("mnist" if given.job == "mnist" else "traced_speed")
        require(
            example.is_file(),
            f"no program at {example}; run `cargo build --release --example {example.name}`",
        )
        (compare_mnist if given.job == "mnist" else compare_layers)(given)


if __name__ == "__main__":
    main()
