"""Checks mila on a real GPU, from the folder that pack-gpu-check makes. It needs no Rust and no network.

The most telling stages come first, and each runs whatever became of those before it. A call ends within
`--minutes`, and names the stages that are left. The status is 1 if a stage failed or missed its target, and
otherwise 3 if some are left.
"""

import argparse
import gzip
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import ROOT, CheckError, require, write_random_ids
from stages import Output, Runner, Stage
from workloads import GPU_DECODE, GPU_TRAIN, REHEARSAL_DECODE, REHEARSAL_TRAIN, WARM_UP_STEPS

TRAINING_TARGET = 1.1  # times compiled PyTorch
DECODING_TARGET = 3.0  # times eager transformers
PEER = ROOT / "scripts/torch_gpu_peer.py"
FLASH_KERNELS = ("flash_forward", "flash_queries_backward", "flash_keys_backward")
# The emulator compiles with g++, and runs on the CPU.
REHEARSAL_SLOWDOWN = 10


class Checks:
    def __init__(self, runner: Runner, folder: Path, rehearsing: bool) -> None:
        self.runner = runner
        self.folder = folder
        self.rehearsing = rehearsing
        self.shape = REHEARSAL_TRAIN if rehearsing else GPU_TRAIN
        self.lengths = REHEARSAL_DECODE if rehearsing else GPU_DECODE
        self.ids = folder / "ids.bin"
        self.last = Output("", "")
        write_random_ids(self.ids, self.shape.vocab, 200_000)
        for program in ("mila", "devices"):
            (folder / program).write_bytes(gzip.decompress((ROOT / f"bin/{program}.gz").read_bytes()))
            (folder / program).chmod(0o755)

    def mila(self, *arguments: object, device: str = "cuda", **settings: str) -> Any:
        command = (self.folder / "mila", *arguments, "--device", device, "--json")
        self.last = self.runner.run(*command, quiet=True, **settings)
        require("is wrong on" not in self.last.stderr, "a fast kernel failed its check on first use")
        return json.loads(self.last.stdout)

    def tests(self, *filters: str, skip: tuple[str, ...] = (), under: tuple[str, ...] = ()) -> str:
        skips = [word for name in ("emulated", "choice", *skip) for word in ("--skip", name)]
        report = self.runner.run(*under, self.folder / "devices", "--ignored", *skips, *filters)
        require("ok. 0 passed" not in report.stdout, f"no test matches {filters}")
        require("is wrong on" not in report.stderr, "a fast kernel failed its check on first use")
        return next(line for line in report.stdout.splitlines() if line.startswith("test result"))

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

    def peer(self, *arguments: object) -> Any:
        flags = ["--rehearse"] if self.rehearsing else []
        return json.loads(self.runner.run(sys.executable, PEER, *arguments, *flags, quiet=True).stdout)

    def peers(self, rate: Callable[[Any], float], *arguments: object) -> dict[str, float]:
        """Eager and compiled PyTorch's rates. A side that fails is reported and left out."""
        rates = {}
        for name, flags in {"eager": [], "compiled": ["--compile"]}.items():
            try:
                rates[name] = rate(self.peer(*arguments, *flags))
                self.runner.say(f"PyTorch {name}: {rates[name]:,.0f} tokens/s")
            except CheckError as error:
                self.runner.say(f"PyTorch {name} did not run: {error}")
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
        for library in cuda["libraries"]:
            self.runner.say(f"{library['name']}: {library['version']} at {library['path']}")
        gpu = cuda["cards"][0]
        faults = [check for check in gpu["checks"] if check["fault"]]
        require(not gpu["problem"] and not faults, f"{gpu['problem'] or faults}")
        libraries = f"driver {cuda['driver']}, NVRTC {cuda['nvrtc']}, cuBLAS {cuda['cublas']}"
        return f"{gpu['name']}; {libraries}; {len(gpu['checks'])} fast kernels match their references"

    def parity(self) -> str:
        slow = ("huge", "large") if self.rehearsing else ()
        return self.tests(skip=("ptx::", "attention::", "nccl::", *slow))

    def attention(self) -> str:
        return self.tests("attention::", skip=("huge",) if self.rehearsing else ())

    def sanitize(self, tool: str) -> str:
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if program is None:
            raise CheckError("compute-sanitizer was not found; put the toolkit's bin folder on PATH")
        # Running out of memory is one of the tests, so a failed call is no finding. cuBLAS's kernels are
        # not ours to check, and would take most of the time.
        options = ("--error-exitcode", "9", "--report-api-errors", "no", "--kernel-name-exclude", "kns=nvjet")
        tests = ("::bf16", "each_tile", "mixed_precision::", "optimizers", "models::gpt2")
        under = (program, "--tool", tool, *options)
        return self.tests("--test-threads=1", *tests, skip=("huge", "large"), under=under)

    def learns(self, recipe: str, changes: dict[str, object]) -> str:
        """f32 follows the CPU, and bf16, which takes flash attention, learns as well as f32."""
        text = ROOT / "text.txt"
        brief = changes | {"train.steps": 3, "train.schedule": "constant", "train.precision": "f32"}
        on_cpu = self.fit(recipe, text, brief, device="cpu")[1]
        on_gpu = self.fit(recipe, text, brief)[1]
        apart = max(abs(a["loss"] - b["loss"]) for a, b in zip(on_cpu, on_gpu, strict=True))
        require(apart < 2e-3, f"{recipe} is {apart:.2g} from the CPU's loss within three steps")
        self.fit(recipe, text, brief | {"train.precision": "bf16"}, MILA_CUDA_PROFILE="1")
        require(all(name in self.last.stderr for name in FLASH_KERNELS), f"{recipe} took plain attention")
        full, mixed = (self.fit(recipe, text, changes | {"train.precision": p})[1] for p in ("f32", "bf16"))
        first = full[0]["loss"]
        ends = (full[-1]["val_loss"], mixed[-1]["val_loss"])
        summary = f"{recipe} from {first:.2f} to {ends[0]:.3f} in f32 and {ends[1]:.3f} in bf16"
        self.runner.say(summary)
        require(ends[0] < 0.95 * first and abs(ends[1] - ends[0]) < 0.03 * ends[0], summary)
        return summary

    def learning(self) -> str:
        """Real recipes on real text. The Llama has GPT-2's head size and sequence, and the MoE uses Muon."""
        common: dict[str, object] = {"train.steps": 300, "train.eval_every": 0, "train.checkpoint_every": 0}
        common |= {"data.validation": 0.01, "report.sample_tokens": 0}
        if self.rehearsing:
            common |= {"train.steps": 12, "train.batch": 2, "train.sequence": 16, "train.schedule.warmup": 1}
            common |= {"model.layers": 1, "tokenizer.vocab": 300, "data.validation": 0.0005}
        long: dict[str, object] = {"model.context": 1024, "train.sequence": 1024, "train.batch": 4}
        runs: dict[str, dict[str, object]] = {
            "llama-small": long | {"model.block.attention.head_size": 64},
            "moe-small": {"train.optimizer": "muon"},
        }
        return "; ".join(self.learns(recipe, changes | common) for recipe, changes in runs.items())

    def training_speed(self) -> str:
        def rate(elapsed: list[float]) -> float:
            steps = [end - start for start, end in pairwise(elapsed)][WARM_UP_STEPS:]
            return self.shape.tokens_per_step / statistics.median(steps)

        ours = rate([step["elapsed_s"] for step in self.fit_gpt2(self.shape.steps)[1]])
        self.runner.say(f"mila: {ours:,.0f} tokens/s")
        peers = self.peers(lambda result: rate(result["elapsed_s"]), "train", self.ids)
        return self.verdict(ours, peers, "compiled", TRAINING_TARGET)

    def llama(self) -> Path:
        """A model with random weights in the shape of Llama 3.2 1B, which both sides read."""
        folder = self.folder / "llama"
        if not (folder / "config.json").exists():
            self.peer("save", folder)
        return folder

    def decode(self, weights: str, prompt: int) -> float:
        lengths = ("--prompt-tokens", prompt, "--new-tokens", self.lengths.tokens)
        rates = self.mila("bench", "decode", self.llama(), *lengths, "--weights", weights)
        prefill, decoding = rates["prefill_tokens_per_s"], float(rates["decode_tokens_per_s"])
        self.runner.say(
            f"mila in {weights}, {prompt} tokens: prefill {prefill:,.0f}/s, decoding {decoding:,.0f}/s"
        )
        return decoding

    def decoding_speed(self) -> str:
        """The target is for bf16 and a short prompt. The log also has quantized weights and a long prompt."""
        ours = self.decode("bf16", self.lengths.prompt)
        self.decode("bf16", self.lengths.long_prompt)
        for weights in ("int8", "int4"):
            self.decode(weights, self.lengths.prompt)
        peers = self.peers(lambda result: float(result["tokens_per_s"]), "decode", self.llama())
        return self.verdict(ours, peers, "eager", DECODING_TARGET)

    def profile(self) -> str:
        run = self.fit_gpt2(5, MILA_CUDA_PROFILE="1")[0]
        options = ("--prompt-ids", "1,2,3", "--max-tokens", 20, "--top-p", 0.9, "--weights", "bf16")
        self.mila("generate", run, *options, "--ignore-eos", MILA_CUDA_PROFILE="1")
        return "the log's two tables are five steps of GPT-2, and 20 tokens without graphs"

    def stages(self) -> dict[str, Stage]:
        """The limits add up to 26 minutes, and to three calls."""
        table: dict[str, tuple[Callable[[], str], int]] = {
            "doctor": (self.doctor, 70),
            "ptx": (lambda: self.tests("ptx::"), 20),
            "parity": (self.parity, 180),
            "attention": (self.attention, 130),
            "learning": (self.learning, 140),
            "training-speed": (self.training_speed, 220),
            "decoding-speed": (self.decoding_speed, 220),
            "nccl": (lambda: self.tests("nccl::"), 40),
            "profile": (self.profile, 60),
            "memcheck": (lambda: self.sanitize("memcheck"), 160),
            "racecheck": (lambda: self.sanitize("racecheck"), 200),
            "synccheck": (lambda: self.sanitize("synccheck"), 120),
        }
        slowdown = REHEARSAL_SLOWDOWN if self.rehearsing else 1
        return {name: Stage(check, seconds * slowdown) for name, (check, seconds) in table.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument("--out", type=Path, default="gpu-check-results", help="for log.txt and results.json")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit of this call (default: 9.5)")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for the emulator")
    args = parser.parse_args()
    if not (ROOT / "bin/devices.gz").exists():
        parser.error("run the copy of this script in the folder that scripts/pack-gpu-check makes")
    runner = Runner(args.out)
    with TemporaryDirectory() as folder:
        stages = Checks(runner, Path(folder), args.rehearse).stages()
        if unknown := [name for name in args.stages if name not in stages]:
            parser.error(f"no stage named {unknown[0]}; choose from {', '.join(stages)}")
        try:
            passed, left = runner.run_stages(
                {name: stages[name] for name in args.stages or stages}, 60 * args.minutes
            )
        except KeyboardInterrupt:
            sys.exit(f"interrupted; {args.out} has the results so far")
    if left:
        runner.say(f"Left for another call: {' '.join(left)}")
    sys.exit(1 if not passed else 3 if left else 0)


if __name__ == "__main__":
    main()
