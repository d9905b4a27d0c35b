"""The ways to run PyTorch on this processor, and taking turns with the fastest of them."""

import ctypes.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from common import ROOT, Finished, run

Result = TypeVar("Result")

# What holds PyTorch's own kernels, oneDNN, MKL and OpenBLAS to AVX2.
HELD_TO_AVX2 = [
    "ATEN_CPU_CAPABILITY=avx2",
    "ONEDNN_MAX_CPU_ISA=AVX2",
    "MKL_ENABLE_INSTRUCTIONS=AVX2",
    "OPENBLAS_CORETYPE=HASWELL",
    # torch.compile would take kernels from its cache that were written for wider vectors.
    f"TORCHINDUCTOR_CACHE_DIR={ROOT / 'target/inductor-avx2'}",
]


@cache
def has_instructions(*flags: str) -> bool:
    """Whether Linux lists any of these flags for the processor."""
    listing = Path("/proc/cpuinfo")
    return listing.exists() and not set(flags).isdisjoint(listing.read_text().split())


def is_held_to_avx2() -> bool:
    return os.environ.get("MILA_ISA", "").lower() == "avx2"


@dataclass(frozen=True)
class Torch:
    """One way to run PyTorch."""

    compiled: bool
    bf16: bool
    # The OpenBLAS to preload in place of PyTorch's own BLAS.
    openblas: str | None

    @property
    def name(self) -> str:
        parts = ["compiled" if self.compiled else "eager", "bf16" if self.bf16 else "f32"]
        return ", ".join([*parts, "OpenBLAS"] if self.openblas else parts)

    def environment(self) -> list[str]:
        variables = [f"LD_PRELOAD={self.openblas}"] if self.openblas else []
        if is_held_to_avx2():
            return variables + HELD_TO_AVX2
        # OpenBLAS takes slow kernels on a processor that is newer than itself.
        return variables + (["OPENBLAS_CORETYPE=SKYLAKEX"] if has_instructions("avx512bw") else [])

    def __call__(self, script: str, *arguments: object) -> Finished:
        """Runs a script of this folder, which takes `--compile` and `--bf16`."""
        flags = ["--compile"] * self.compiled + ["--bf16"] * self.bf16
        return run("env", *self.environment(), sys.executable, ROOT / "scripts" / script, *arguments, *flags)


def torch_settings(compiled: bool = True) -> list[Torch]:
    """Eager and compiled; in f32 with each BLAS that is installed, and in bf16 if the processor has it."""
    openblas = ctypes.util.find_library("openblas") if sys.platform == "linux" else None
    if openblas is None and sys.platform == "linux":
        print("OpenBLAS is not installed; on AMD processors PyTorch is faster with it", file=sys.stderr)
    arithmetic = [(False, library) for library in dict.fromkeys([None, openblas])]
    if has_instructions("avx512_bf16", "amx_bf16", "bf16") and not is_held_to_avx2():
        arithmetic.append((True, None))
    modes = [False, True] if compiled else [False]
    return [Torch(mode, bf16, library) for bf16, library in arithmetic for mode in modes]


def take_turns(
    ours: dict[str, Callable[[], Result]],
    peers: dict[str, Callable[[], Result]],
    rate: Callable[[list[Result]], float],
    rounds: int,
) -> dict[str, list[Result]]:
    """Runs each side in turn, `rounds` times. A peer drops out once it is a fifth behind the fastest peer."""
    sides = ours | peers
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for index in range(rounds):
        for name, side in sides.items():
            results[name].append(side())
            print(f"round {index + 1}, {name}: {rate(results[name][-1:]):,.1f} a second", file=sys.stderr)
        best = max((rate(results[name]) for name in peers), default=0.0)
        sides = {name: sides[name] for name in sides if name in ours or rate(results[name]) >= 0.8 * best}
    return results
