"""Checks that llama.cpp runs what `mila export --format gguf` writes as mila does.

Of the F32 file it requires mila's ids for a varied text, mila's greedy tokens and text, and mila's prompt for
a chat. It reports the perplexity of every file, and requires that of Q8_0 to be within 1% of that of F32.

A recipe is trained on --data first. `tiny-FAMILY` is a random model of tests/fixtures, of which only the
greedy tokens and their probabilities are compared.
"""

import json
import re
import shutil
import socket
import struct
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError

from safetensors.numpy import load_file, save_file

from common import ROOT, CheckError, Mila, argument_parser, available_cores, check_all, positive, require

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral", "granitemoe"]
# These come from tests/fixtures/gguf, as their models in hf/ have settings that llama.cpp lacks.
CONVERTED = [
    "smollm3",
    "granite",
    "qwen3_moe",
    "olmo2",
    "phi3",
    "gpt_neox",
    "gemma3_text",
    "lfm2",
    "qwen3_5_text",
]
TINY = [f"tiny-{family}" for family in FAMILIES + CONVERTED]
MODELS = [
    *TINY,
    *("llama-small", "moe-small", "openai-community/gpt2"),
    *("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
]
TYPES = {"f32": "F32", "f16": "F16", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
VARIED = (
    "  Two spaces, a\ttab,   three more \n\n\nand lines.\r\nIt's; they'LL, we've  'd don't! \n"
    "1 22 333 4444 3.14159 1,000,000 x86_64 ½ ² ٣٤٥ Ⅳ a1b2  7\n"
    "naïve café Fluß Ελλάδα Москва שלום مرحبا हिन्दी 東京都に行く 한국어 "
    "😸👍🏽 👨\u200d👩\u200d👧 \u00a0 \u3000.\n"
    "fn main() {\n        let x = a[0]->b?.c; // ===== \\n\n}\n"
    "<|endoftext|>after<|endoftext|> spaced <|im_start|>user\nHi<|im_end|>\n<s> a</s> <|endoftext   "
)
PROMPTS = ["ROMEO:", "The capital of France is", "Once upon a time, there"]
NEW_TOKENS = 32
WINDOW = 256
# The most that a greedy token's log-probability may differ by. llama.cpp reads GELU from a table in f16.
TOLERANCE = {"gpt2": 5e-3, "gptneox": 5e-3, "gemma3": 5e-3, "other": 1e-3}
# An f32 cache and plain attention, as flash attention rounds to f16.
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "-fit", "off"]


@dataclass(frozen=True)
class Server:
    """A llama-server on this machine."""

    port: int

    def __call__(self, path: str, **request: object) -> Any:
        data = json.dumps(request).encode() if request else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}/{path}", data) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise CheckError(f"llama-server answers /{path} with {error.read().decode()}") from error


@dataclass(frozen=True)
class Checker:
    mila: Mila
    llama: Path
    text: str
    windows: int
    steps: int | None
    threads: int

    def program(self, name: str, file: Path, *options: object) -> list[str]:
        words = [self.llama / name, "-m", file, "-t", self.threads, *EXACT, *options]
        return [str(word) for word in words]

    @contextmanager
    def serve(self, file: Path) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = Server(free.getsockname()[1])
        log = file.with_suffix(".log")
        options = ["--host", "127.0.0.1", "--port", server.port, "-c", WINDOW, "-np", 1, "--special"]
        command = self.program("llama-server", file, *options)
        with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError, CheckError):
                        server("health")
                        break
                    time.sleep(0.2)
                require(process.poll() is None, f"llama-server ended: {log.read_text()[-1000:]}")
                yield server
            finally:
                process.kill()

    def export(self, model: str | Path, weights: str, folder: Path) -> tuple[Path, str]:
        file = folder / f"{weights}.gguf"
        exported = self.mila("export", model, "--format", "gguf", "--weights", weights, "--out", file)
        return file, exported.json()["model_type"]

    def compare_ids(self, model: str | Path, server: Server, folder: Path, alphabet: set[str] | None) -> str:
        text = "".join(c for c in self.text[:20_000] + VARIED if alphabet is None or c in alphabet)
        ours = prepared_ids(self.mila, model, text, folder)
        theirs = server("tokenize", content=text)["tokens"]
        same = common_prefix(ours, theirs)
        require(ours == theirs, f"from token {same}, {theirs[same:][:8]} is not {ours[same:][:8]}")
        return f"{len(ours)} ids are equal"

    def compare_greedy(self, model: str | Path, server: Server, prompts: list[str], architecture: str) -> str:
        options = ["--weights", "f32", "--temperature", 0, "--max-tokens", NEW_TOKENS]
        listed = (word for prompt in prompts for word in ("--prompt", prompt))
        lines = self.mila("generate", model, *options, *listed).stdout.split("\n")[:-1]
        worst = 0.0
        count = 0
        for prompt, ours in zip(prompts, map(json.loads, lines), strict=True):
            greedy = {"temperature": 0, "n_probs": 2, "return_tokens": True, "cache_prompt": False}
            theirs = server("completion", prompt=prompt, n_predict=NEW_TOKENS, **greedy)
            # llama.cpp lists an end token, and mila does not.
            ids = theirs["tokens"][: -1 if theirs["stop_type"] == "eos" else None]
            end = server("detokenize", tokens=theirs["tokens"][len(ids) :])["content"]
            text = theirs["content"].removesuffix(end)
            if ids != ours["ids"]:
                same = common_prefix(ids, ours["ids"])
                best = theirs["completion_probabilities"][same]["top_logprobs"]
                shown = ", ".join(f"{token['id']} at {token['logprob']:.6f}" for token in best)
                raise CheckError(
                    f"after {prompt!r} and {same} tokens, mila takes {ours['ids'][same:][:1]}; "
                    f"llama.cpp's best are {shown}"
                )
            require(text == ours["text"], f"after {prompt!r}, {text!r} is not {ours['text']!r}")
            pairs = zip(ours["logprobs"], theirs["completion_probabilities"], strict=False)
            worst = max([worst, *(abs(logprob - token["logprob"]) for logprob, token in pairs)])
            count += len(ids)
        summary = f"{count} greedy tokens are equal, with log-probabilities within {worst:.1e}"
        tolerance = TOLERANCE.get(architecture, TOLERANCE["other"])
        require(worst <= tolerance, f"{summary}, which is over {tolerance:g}")
        return summary

    def compare_chat(self, model: str | Path, server: Server, folder: Path) -> str:
        log = folder / "chat.jsonl"
        options = ["--log", str(log), "--weights", "f32", "--temperature", "0", "--max-tokens", "64"]
        lines = "What is the capital of France?\nSay “café” 😸.\n".encode()
        subprocess.run(
            [self.mila.binary, "chat", model, *options], input=lines, check=True, capture_output=True
        )
        turns = [json.loads(line) for line in log.read_bytes().splitlines()]
        for turn in turns:
            *messages, ours = turn["messages"]
            prompt = server("apply-template", messages=messages)["prompt"]
            ids = server("tokenize", content=prompt, add_special=True)["tokens"]
            require(ids == turn["prompt_ids"], f"{prompt!r} is {ids}, not {turn['prompt_ids']}")
            reply = server("v1/chat/completions", messages=messages, temperature=0, max_tokens=64)
            theirs = reply["choices"][0]["message"]["content"].removesuffix(server("props")["eos_token"])
            require(theirs == ours["content"], f"the reply {theirs!r} is not {ours['content']!r}")
        return f"the prompts and replies of {len(turns)} turns of chat are equal"

    def perplexity(self, file: Path, data: Path, window: int) -> float:
        # It may exit before its last lines are printed, so this takes the running value, a window early.
        options = ["-f", data, "-c", window, "-b", window, "--chunks", self.windows + 1]
        ran = subprocess.run(self.program("llama-perplexity", file, *options), capture_output=True, text=True)
        found = re.search(rf"\[{self.windows}\]([\d.]+),", ran.stdout)
        if found is None:
            raise CheckError(f"llama-perplexity gave no result: {ran.stderr[-1000:]}")
        return float(found[1])

    def compare_perplexities(self, model: str | Path, f32: Path, folder: Path, window: int) -> str:
        data = folder / "last.txt"
        data.write_bytes(self.text[-len(self.text) // 10 :].encode())
        found = {}
        for weights, name in TYPES.items():
            file = f32 if weights == "f32" else self.export(model, weights, folder)[0]
            found[name] = self.perplexity(file, data, window)
            file.unlink()
        changes = {name: value / found["F32"] - 1 for name, value in found.items()}
        summary = "perplexity " + ", ".join(
            f"{name} {found[name]:.4f} ({changes[name]:+.2%})" for name in found
        )
        require(abs(changes["Q8_0"]) <= 0.01, f"{summary}: Q8_0 is not within 1% of F32")
        return summary

    def train(self, recipe: str, folder: Path) -> Path:
        data = folder / "data.txt"
        run = folder / "run"
        data.write_bytes(self.text.encode())
        steps = ["--stop-after", self.steps] if self.steps else []
        self.mila("train", recipe, "--data", data, "--out", run, *steps)
        return run

    def check(self, name: str) -> str:
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            is_tiny = name in TINY
            model: str | Path = name
            if is_tiny:
                model = tiny_model(self.mila, name.removeprefix("tiny-"), folder / "model")
            elif not Path(name).is_dir() and (ROOT / "configs" / f"{name}.json").is_file():
                model = self.train(name, folder)
            file, architecture = self.export(model, "f32", folder)
            prompts = ["ROMEO", "HELLO1WORLD", "7Z"] if is_tiny else PROMPTS
            with self.serve(file) as server:
                results = [f"as {architecture}", self.compare_greedy(model, server, prompts, architecture)]
                if is_tiny:
                    return ", ".join(results)
                results.append(self.compare_ids(model, server, folder, alphabet(Path(model))))
                if has_template(file):
                    results.append(self.compare_chat(model, server, folder))
                window = min(WINDOW, server("v1/models")["data"][0]["meta"]["n_ctx_train"])
            return "\n      ".join([*results, self.compare_perplexities(model, file, folder, window)])


def prepared_ids(mila: Mila, model: str | Path, text: str, folder: Path) -> list[int]:
    """mila's ids for `text`, with no token added."""
    data = folder / "varied.txt"
    config = folder / "prepare.json"
    out = folder / "tokens"
    data.write_bytes(text.encode())
    config.write_text(json.dumps({"data": {"train": [data.name], "validation": 0}}))
    count = mila("prepare", config, "--init", model, "--out", out).json()["tokens"]
    ids = (out / "train-00000.bin").read_bytes()[1024:]
    return list(struct.unpack(f"<{count}{'H' if len(ids) == 2 * count else 'I'}", ids))


def common_prefix(a: list[int], b: list[int]) -> int:
    """The length of two lists' common prefix."""
    shorter = min(len(a), len(b))
    return next((at for at in range(shorter) if a[at] != b[at]), shorter)


def has_template(file: Path) -> bool:
    """Whether the file has a chat template of its own. Without one, the server reports its default."""
    with file.open("rb") as gguf:
        return b"tokenizer.chat_template" in gguf.read(32 << 20)


def alphabet(model: Path) -> set[str] | None:
    """The characters of a tokenizer that knows only some."""
    if not model.is_dir():
        return None
    tokenizer = json.loads((model / "tokenizer.json").read_bytes())
    is_char = tokenizer["pre_tokenizer"] is None and not tokenizer["model"].get("byte_fallback")
    return set(tokenizer["model"]["vocab"]) if is_char else None


def tiny_model(mila: Mila, family: str, folder: Path) -> Path:
    """A fixture with a tokenizer, which llama-server needs, and with no end token."""
    changes: dict[str, None] = {"bos_token_id": None, "eos_token_id": None}
    if family in CONVERTED:
        mila("export", ROOT / f"tests/fixtures/gguf/{family}.gguf", "--out", folder)
    else:
        shutil.copytree(ROOT / "tests/fixtures/hf" / family, folder)
        changes |= {"sliding_window": None, "layer_types": None}
    config = json.loads((folder / "config.json").read_text()) | changes
    if family == "qwen2":
        # llama.cpp's qwen2 needs a width that the heads fill. As it is, this one would become a llama.
        width = config["hidden_size"]
        config["hidden_size"] = config["hidden_size"] - 1
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in tensors.items():
            tensors[name] = tensor[
                tuple(slice(-1 if size == width else None) for size in tensor.shape)
            ].copy()
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    vocab = {character: id for id, character in enumerate("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 ")}
    tokenizer = {"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=MODELS,
        metavar="MODEL",
        help=f"a recipe in configs/, a folder, a hub name or tiny-FAMILY (default: {' '.join(MODELS)})",
    )
    parser.add_argument("--llama", type=Path, required=True, help="a folder with llama.cpp's programs")
    parser.add_argument("--data", type=Path, required=True, help="a text; perplexity is of its last tenth")
    parser.add_argument("--windows", type=positive, default=16, help=f"of {WINDOW} tokens (default: 16)")
    parser.add_argument("--steps", type=positive, help="the step to stop training at (default: the last)")
    parser.add_argument("--threads", type=positive, default=available_cores(), help="llama.cpp's threads")
    args = parser.parse_args()
    try:
        text = args.data.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the data: {error}")
    check_all(args.models, Checker(args.mila, args.llama, text, args.windows, args.steps, args.threads).check)


if __name__ == "__main__":
    main()
