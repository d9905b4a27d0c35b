"""Checks mila on a real GPU, from the folder that pack-gpu-check makes. It needs no Rust and no network.

Every stage runs, whatever became of those before it, and each ends within ten minutes. The status is 1 if any
failed or missed its target.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import ROOT, CheckError, check_all, require, write_random_ids
from workloads import GPU_DECODE, GPU_TRAIN, REHEARSAL_DECODE, REHEARSAL_TRAIN, WARM_UP_STEPS

STAGE_SECONDS = 570
TRAINING_TARGET = 1.0  # times compiled PyTorch
DECODING_TARGET = 3.0  # times eager transformers


class Stages:
    def __init__(self, folder: Path, rehearsing: bool) -> None:
        self.folder = folder
        self.rehearsing = rehearsing
        self.shape = REHEARSAL_TRAIN if rehearsing else GPU_TRAIN
        self.lengths = REHEARSAL_DECODE if rehearsing else GPU_DECODE
        self.deadline = 0.0
        self.ids = folder / "ids.bin"
        write_random_ids(self.ids, self.shape.vocab, 200_000)

    def run(self, *command: object, **settings: str) -> str:
        """Gives the standard output, and shows it if the command fails."""
        words = [str(word) for word in command]
        finished = subprocess.run(
            words,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | settings,
            timeout=max(self.deadline - time.monotonic(), 1),
        )
        require(finished.returncode == 0, f"`{' '.join(words)}` failed:\n{finished.stdout[-6000:]}")
        return finished.stdout

    def mila(self, *arguments: object, device: str = "cuda", **settings: str) -> Any:
        return json.loads(self.run(ROOT / "bin/mila", *arguments, "--device", device, "--json", **settings))

    def tests(self, *filters: str, under: tuple[str, ...] = ()) -> str:
        skipped = ["emulated", "choice", *(["huge", "large"] if self.rehearsing or under else [])]
        skips = [word for name in skipped for word in ("--skip", name)]
        report = self.run(*under, ROOT / "bin/devices", "--ignored", *skips, *filters)
        require("ok. 0 passed" not in report, f"no test matches {filters}")
        return next(line for line in report.splitlines() if line.startswith("test result"))

    def fit(
        self, recipe: str, data: Path, changes: dict[str, object], **options: str
    ) -> tuple[Path, list[Any]]:
        """Trains in a new folder. Gives that, and the lines of its log."""
        out = self.folder / f"run-{time.monotonic_ns()}"
        sets = [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
        self.mila("train", recipe, "--data", data, "--out", out, *sets, **options)
        return out, [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def fit_gpt2(self, steps: int, **settings: str) -> tuple[Path, list[Any]]:
        shape = self.shape
        changes: dict[str, object] = {
            f"model.{key}": getattr(shape, key) for key in ("vocab", "context", "width", "layers")
        }
        changes |= {"model.block.attention.heads": shape.heads, "model.block.mlp.hidden": shape.hidden}
        changes |= {"train.batch": shape.batch, "train.sequence": shape.sequence, "train.steps": steps}
        return self.fit("bench/gpt2", self.ids, changes | {"train.precision": "bf16"}, **settings)

    def peers(self, rate: Callable[[Any], float], *arguments: object) -> dict[str, float]:
        """Eager and compiled PyTorch's rates. A side that fails is reported and left out."""
        rates = {}
        for name, flags in {"eager": [], "compiled": ["--compile"]}.items():
            flags += ["--rehearse"] if self.rehearsing else []
            try:
                peer = self.run(sys.executable, ROOT / "scripts/torch_gpu_peer.py", *arguments, *flags)
                rates[name] = rate(json.loads(peer))
            except (CheckError, subprocess.TimeoutExpired) as error:
                print(f"PyTorch {name} did not run: {error}", flush=True)
        return rates

    def verdict(self, ours: float, peers: dict[str, float], peer: str, target: float) -> str:
        ratios = "".join(f"; {name} {rate:,.0f}, ratio {ours / rate:.2f}" for name, rate in peers.items())
        summary = f"{ours:,.0f} tokens/s{ratios}"
        require(len(peers) == 2, f"{summary}; a peer is missing")
        if self.rehearsing:
            return f"{summary} (emulated against the CPU, so these mean nothing)"
        require(ours >= target * peers[peer], f"{summary}; the target is {target} times {peer}")
        return summary

    def doctor(self) -> str:
        cuda = self.mila("doctor")["cuda"]
        gpu = cuda["cards"][0]
        faults = [check for check in gpu["checks"] if check["fault"]]
        require(not gpu["problem"] and not faults, f"{gpu['problem'] or faults}")
        libraries = f"driver {cuda['driver']}, NVRTC {cuda['nvrtc']}, cuBLAS {cuda['cublas']}"
        return f"{gpu['name']}; {libraries}; {len(gpu['checks'])} fast kernels match their references"

    def ptx(self) -> str:
        return self.tests("ptx::")

    def parity(self) -> str:
        return self.tests("--skip", "ptx::")

    def sanitize(self, tool: str) -> str:
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if program is None:
            require(self.rehearsing, "compute-sanitizer was not found; put the toolkit's bin folder on PATH")
            return "not run: a rehearsal has no compute-sanitizer"
        # Running out of memory is one of the tests, so a failed call is no finding.
        under = (program, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no")
        return self.tests("--test-threads=1", "::bf16", "::f32", "optimizers", "models::gpt2", under=under)

    def learning(self) -> str:
        """Real recipes on real text: f32 follows the CPU, and bf16 learns as well as f32."""
        text = ROOT / "text.txt"
        summary = []
        changes: dict[str, object] = {"train.steps": 300, "train.eval_every": 0, "train.checkpoint_every": 0}
        if self.rehearsing:
            changes |= {"train.steps": 12, "train.batch": 2, "train.sequence": 16, "train.schedule.warmup": 1}
            changes |= {"model.layers": 1, "tokenizer.vocab": 300, "data.validation": 0.0005}
        for recipe in ("llama-small", "moe-small"):
            on_cpu = self.fit(
                recipe, text, changes | {"train.steps": 5, "train.schedule": "constant"}, device="cpu"
            )[1]
            on_gpu = self.fit(recipe, text, changes | {"train.steps": 5, "train.schedule": "constant"})[1]
            apart = max(abs(a["loss"] - b["loss"]) for a, b in zip(on_cpu, on_gpu, strict=True))
            require(apart < 2e-3, f"{recipe} is {apart:.2g} from the CPU's loss within five steps")
            full, mixed = (
                self.fit(recipe, text, changes | {"train.precision": p})[1] for p in ("f32", "bf16")
            )
            first = full[0]["loss"]
            ends = (full[-1]["val_loss"], mixed[-1]["val_loss"])
            summary.append(f"{recipe} from {first:.2f} to {ends[0]:.3f} in f32 and {ends[1]:.3f} in bf16")
            require(ends[0] < 0.95 * first and abs(ends[1] - ends[0]) < 0.03 * ends[0], summary[-1])
        return "; ".join(summary)

    def training_speed(self) -> str:
        def rate(elapsed: list[float]) -> float:
            steps = [end - start for start, end in pairwise(elapsed)][WARM_UP_STEPS:]
            return self.shape.tokens_per_step / statistics.median(steps)

        ours = rate([step["elapsed_s"] for step in self.fit_gpt2(self.shape.steps)[1]])
        peers = self.peers(lambda result: rate(result["elapsed_s"]), "--data", self.ids)
        return self.verdict(ours, peers, "compiled", TRAINING_TARGET)

    def decode(self, run: Path, **settings: str) -> float:
        prompt = ",".join(map(str, range(self.lengths.prompt)))
        tokens = self.lengths.tokens
        options = ("--prompt-ids", prompt, "--max-tokens", tokens, "--temperature", 0, "--weights", "bf16")
        return (tokens - 1) / float(
            self.mila("generate", run, *options, "--ignore-eos", **settings)["decode_s"]
        )

    def decoding_speed(self) -> str:
        run = self.fit_gpt2(1)[0]
        ours = max(self.decode(run) for _ in range(4))
        return self.verdict(
            ours, self.peers(lambda result: float(result["tokens_per_s"])), "eager", DECODING_TARGET
        )

    def profile(self) -> str:
        self.decode(self.fit_gpt2(5, MILA_CUDA_PROFILE="1")[0], MILA_CUDA_PROFILE="1")
        return "the two tables above are five training steps, and one generation without graphs"

    def table(self) -> dict[str, Callable[[], str]]:
        return {
            "doctor": self.doctor,
            "ptx": self.ptx,
            "parity": self.parity,
            "memcheck": lambda: self.sanitize("memcheck"),
            "racecheck": lambda: self.sanitize("racecheck"),
            "synccheck": lambda: self.sanitize("synccheck"),
            "learning": self.learning,
            "training-speed": self.training_speed,
            "decoding-speed": self.decoding_speed,
            "profile": self.profile,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for the emulator")
    args = parser.parse_args()
    if not (ROOT / "bin/devices").exists():
        parser.error("run the copy of this script in the folder that scripts/pack-gpu-check makes")
    with TemporaryDirectory() as folder:
        stages = Stages(Path(folder), args.rehearse)
        if unknown := [name for name in args.stages if name not in stages.table()]:
            parser.error(f"no stage named {unknown[0]}; choose from {', '.join(stages.table())}")

        def run_stage(name: str) -> str:
            stages.deadline = time.monotonic() + STAGE_SECONDS
            return stages.table()[name]()

        check_all(args.stages or stages.table(), run_stage)


if __name__ == "__main__":
    main()
