"""Writes tests/fixtures/dpo: a tiny Llama, some preference pairs, and what TRL's DPOTrainer makes of them.

Each case takes three steps of plain SGD on all its pairs. CASE.json has TRL's metrics of each step, and
CASE.safetensors the first step's gradients, as `grad.NAME`, and the change of the weights, as `moved.NAME`.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from common import ROOT

FOLDER = ROOT / "tests/fixtures/dpo"
SPECIAL = ["<|im_start|>", "<|im_end|>"]
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIRS = [
    ("the sky is", " blue", " a kind of cheese"),
    ("say hello", " hello there", " no"),
    ("two and two make", " four", " five"),
]
METRICS = ["loss", "logps/chosen", "logps/rejected"]
METRICS += [f"rewards/{name}" for name in ["chosen", "rejected", "margins", "accuracies"]]


def said(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content.strip()}]


CASES: dict[str, list[dict[str, Any]]] = {
    "strings": [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad in PAIRS],
    "messages": [
        {
            "prompt": said("user", "hi") + said("assistant", "yes") + said("user", asked),
            "chosen": said("assistant", good),
            "rejected": said("assistant", bad),
        }
        for asked, good, bad in PAIRS
    ],
}


def write_model(folder: Path) -> None:
    vocab = {token: id for id, token in enumerate([*SPECIAL, *"abcdefghijklmnopqrstuvwxyz \n"])}
    characters = Tokenizer(models.BPE(vocab, []))
    characters.decoder = decoders.Fuse()
    characters.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=SPECIAL[1])
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(vocab), initializer_range=0.3, eos_token_id=1, bos_token_id=None, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_case(case: str, scratch: str) -> None:
    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(FOLDER / "model")

    pairs = CASES[case]
    config = DPOConfig(
        output_dir=scratch,
        beta=0.3,
        max_steps=3,
        per_device_train_batch_size=len(pairs),
        optim="sgd",
        learning_rate=0.02,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    model = load()
    tensors: dict[str, Any] = {}
    for name, parameter in model.named_parameters():

        def keep_first(own: Any, key: str = f"grad.{name}") -> None:
            tensors.setdefault(key, own.grad.clone())

        parameter.register_post_accumulate_grad_hook(keep_first)
    tokenizer = AutoTokenizer.from_pretrained(FOLDER / "model")
    trainer = DPOTrainer(
        model, load(), config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    trainer.train()

    for (name, after), before in zip(model.named_parameters(), load().parameters(), strict=True):
        tensors[f"moved.{name}"] = (after - before).detach()
    save_file(tensors, FOLDER / f"{case}.safetensors")
    steps = [{key: line[key] for key in METRICS} for line in trainer.state.log_history if "loss" in line]
    (FOLDER / f"{case}.json").write_text(json.dumps({"pairs": pairs, "steps": steps}) + "\n")


def main() -> None:
    write_model(FOLDER / "model")
    for case in CASES:
        with TemporaryDirectory() as scratch:
            write_case(case, scratch)


if __name__ == "__main__":
    main()
