"""llama.cpp's own converter, for models with random weights."""

import importlib
import json
import sys
from pathlib import Path


def use_checkout(source: Path) -> None:
    """Makes the converter and the `gguf` package those of this checkout of llama.cpp."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]


def convert_without_tokenizer(folder: Path, file: Path, file_type: str) -> None:
    """`file_type` names a `LlamaFileType`, such as ALL_F32."""
    gguf = importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    converter_class = importlib.import_module("conversion").get_model_class(config["architectures"][0])
    converter_class.no_mtp = True
    converter = converter_class(folder, gguf.LlamaFileType[file_type], file, model_name="random")
    if config["model_type"] == "gpt_neox":
        # It knows only transformers 4's name for this.
        converter.hparams["rotary_pct"] = config["rope_parameters"]["partial_rotary_factor"]

    def describe_no_tokenizer() -> None:
        converter.gguf_writer.add_tokenizer_model("no_vocab")
        converter.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab = describe_no_tokenizer
    # Gemma's converter cuts the embedding to the tokenizer's size.
    stand_in = folder / "tokenizer.json"
    vocab = {str(id): id for id in range(config["vocab_size"])}
    stand_in.write_text(json.dumps({"added_tokens": [], "model": {"vocab": vocab}}))
    try:
        converter.write()
    finally:
        stand_in.unlink()
