"""Checks that mila reads what llama.cpp's tools write.

A type, such as Q4_K_M, is --model converted and then quantized by them. mila must give llama.cpp's ids for a
varied text, and a loss within 0.01 of what transformers computes with the file's dequantized weights. The
file is then cut, and overwritten in its header, and each must be refused within a second.

`vocab-NAME` is llama.cpp's models/ggml-vocab-NAME.gguf in a tiny model, of which only the ids are compared.
"""

import importlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from check_gguf import VARIED, common_prefix, prepared_ids
from common import Loss, Mila, argument_parser, check_all, require, run
from llama_converter import use_checkout

TYPES = ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
TOLERANCE = 0.01


def quietly(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, capture_output=True)


@dataclass(frozen=True)
class Checker:
    mila: Mila
    llama: Path
    source: Path
    model: Path
    text: str

    def compare_ids(self, file: Path, folder: Path) -> str:
        # Qwen's `</s>` is an ordinary token. llama.cpp matches it whole all the same, and mila does not.
        text = self.text[:20_000] + (VARIED.replace("</s>", "") if "qwen" in file.name else VARIED)
        ours = prepared_ids(self.mila, file, text, folder)
        options = ("-f", folder / "varied.txt", "--ids", "--no-bos", "--no-escape", "--log-disable")
        theirs = json.loads(run(self.llama / "llama-tokenize", "-m", file, *options).stdout)
        same = common_prefix(ours, theirs)
        require(ours == theirs, f"from token {same}, {ours[same:][:8]} is not {theirs[same:][:8]}")
        return f"{len(ours)} ids are equal"

    def their_loss(self, file: Path, text: str) -> Loss:
        import torch
        from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

        from reference import Reference

        reference = Reference(self.model, PreTrainedTokenizerFast.from_pretrained(self.model))
        dequantized = AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )
        reference.model.load_state_dict(dequantized.state_dict())
        return reference.loss(text)

    def compare_loss(self, file: Path, folder: Path) -> str:
        text = self.text[-16_000:]
        theirs = self.their_loss(file, text)
        data = folder / "last.txt"
        data.write_bytes(text.encode())
        ours = self.mila("eval", file, "--data", data, "--sequence", theirs.sequence).json()
        summary = f"loss {ours['loss']:.4f} against {theirs.mean:.4f} over {theirs.tokens} tokens"
        require(ours["tokens"] == theirs.tokens and abs(ours["loss"] - theirs.mean) <= TOLERANCE, summary)
        return summary

    def damage(self, file: Path) -> str:
        whole = file.read_bytes()
        slowest = 0.0
        for damaged in (whole[:1000], whole[: len(whole) // 2], whole[:4096] + b"\xff" * 64 + whole[4160:]):
            file.write_bytes(damaged)
            start = time.perf_counter()
            ran = subprocess.run([self.mila.binary, "generate", file, "--prompt", "Hi"], capture_output=True)
            slowest = max(slowest, time.perf_counter() - start)
            require(ran.returncode == 1 and b"again" in ran.stderr, f"damage gave {ran.stderr!r}")
        require(slowest < 1, f"a refusal took {slowest:.1f} s")
        return f"damage is refused within {slowest:.2f} s"

    def around_vocabulary(self, name: str, file: Path) -> None:
        """Writes a Llama of width 2 with the tokenizer of that file."""
        gguf = importlib.import_module("gguf")
        fields = gguf.GGUFReader(self.source / f"models/ggml-vocab-{name}.gguf").fields
        writer = gguf.GGUFWriter(file, "llama")
        for key, field in fields.items():
            if key.startswith("tokenizer.") or key == "general.name":
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        for key in ("embedding_length", "feed_forward_length", "context_length"):
            writer.add_uint32(f"llama.{key}", 2)
        writer.add_block_count(1)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(fields["tokenizer.ggml.tokens"].data), 2)}
        shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (2,))
        matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        for tensor, shape in (shapes | {f"blk.0.{matrix}": (2, 2) for matrix in matrices}).items():
            writer.add_tensor(f"{tensor}.weight", np.ones(shape, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def check(self, name: str) -> str:
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            file = folder / "F16.gguf"
            if name.startswith("vocab-"):
                file = folder / f"{name}.gguf"
                self.around_vocabulary(name.removeprefix("vocab-"), file)
                return self.compare_ids(file, folder)
            converter = self.source / "convert_hf_to_gguf.py"
            quietly(sys.executable, converter, self.model, "--outtype", "f16", "--outfile", file)
            if name != "F16":
                quietly(self.llama / "llama-quantize", file, file := folder / f"{name}.gguf", name)
            return "; ".join(
                [self.compare_ids(file, folder), self.compare_loss(file, folder), self.damage(file)]
            )


def main() -> None:
    from huggingface_hub import snapshot_download

    checks = TYPES + [f"vocab-{name}" for name in VOCABULARIES]
    parser = argument_parser(__doc__)
    parser.add_argument("checks", nargs="*", default=checks, help=f"default: {' '.join(checks)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    parser.add_argument("--llama", type=Path, required=True, help="a folder with llama.cpp's programs")
    parser.add_argument("--source", type=Path, required=True, help="a checkout of llama.cpp")
    parser.add_argument("--data", type=Path, required=True, help="a text; the loss is of its last 16 kB")
    args = parser.parse_args()
    use_checkout(args.source)
    model = Path(args.model)
    if not model.is_dir():
        model = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    text = args.data.read_text(encoding="utf-8")
    check_all(args.checks, Checker(args.mila, args.llama, args.source, model, text).check)


if __name__ == "__main__":
    main()
