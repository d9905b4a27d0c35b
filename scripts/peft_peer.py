"""PEFT's and TRL's side of bench_lora.py: tunes as the smollm2-lora recipe does, and prints a JSON object.

`step` times steps on random tokens, and prints `trainable` and `step_s`. `epoch` runs TRL's SFTTrainer over
a file of prompts and completions, saves the adapters, and prints `trainable`. `merge` writes a model with
those adapters.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import ROOT, positive
from workloads import LORA_BATCH, LORA_SEQUENCE, LORA_TIMED_STEPS, WARM_UP_STEPS

RECIPE = json.loads((ROOT / "configs/smollm2-lora.json").read_text())
TRAIN = RECIPE["train"]
OPTIMIZER = TRAIN["optimizer"]


def adapted(name: str, bf16: bool) -> Any:
    """In bf16 the frozen weights are held so too, which saves autocast their conversion."""
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if bf16 else torch.float32)
    lora = RECIPE["model"]["lora"]
    config = LoraConfig(
        r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(base, config)


def trainable(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def time_steps(model: Any, compiled: bool, bf16: bool) -> list[float]:
    parameters = trainable(model)
    optimizer = torch.optim.AdamW(
        parameters, lr=OPTIMIZER["lr"], betas=OPTIMIZER["betas"], weight_decay=0, fused=True
    )
    if compiled:
        # The layers share one compiled graph, which takes a thirtieth of the time to make.
        for layer in model.get_base_model().model.layers:
            layer.compile()
    step_s = []
    for _ in range(WARM_UP_STEPS + LORA_TIMED_STEPS):
        start = time.perf_counter()
        ids = torch.randint(model.config.vocab_size, (LORA_BATCH, LORA_SEQUENCE))
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, TRAIN["clip"])
        optimizer.step()
        optimizer.zero_grad()
        step_s.append(time.perf_counter() - start)
    return step_s[WARM_UP_STEPS:]


def train_epoch(model: Any, args: argparse.Namespace) -> None:
    """With no activation checkpointing, validation or checkpoints, and with little padding."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir=args.out,
        num_train_epochs=TRAIN["epochs"],
        per_device_train_batch_size=args.batch,
        train_sampling_strategy="group_by_length",
        learning_rate=OPTIMIZER["lr"],
        adam_beta1=OPTIMIZER["betas"][0],
        adam_beta2=OPTIMIZER["betas"][1],
        max_grad_norm=TRAIN["clip"],
        lr_scheduler_type="cosine",
        warmup_steps=TRAIN["schedule"]["max_warmup"],
        bf16=args.bf16,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    records = Dataset.from_list([json.loads(line) for line in args.data.read_text().splitlines()])
    trainer = SFTTrainer(model, config, train_dataset=records)
    trainer.train()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["step", "epoch", "merge"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, help="for epoch: the records, as JSON lines")
    parser.add_argument("--batch", type=positive, help="for epoch: the records of a step")
    parser.add_argument("--out", type=Path, help="the folder of the adapters; merge writes to its `merged`")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--compile", action="store_true", help="for step: use torch.compile")
    parser.add_argument("--bf16", action="store_true", help="use bf16 weights and autocast")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    if args.job == "merge":
        base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        PeftModel.from_pretrained(base, args.out).merge_and_unload().save_pretrained(args.out / "merged")
        AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out / "merged")
        return
    model = adapted(args.model, args.bf16).train()
    result: dict[str, object] = {"trainable": sum(parameter.numel() for parameter in trainable(model))}
    if args.job == "step":
        result["step_s"] = time_steps(model, args.compile, args.bf16)
    else:
        train_epoch(model, args)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
