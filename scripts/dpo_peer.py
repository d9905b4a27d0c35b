"""TRL's side of bench_dpo.py: tunes as the smollm2-dpo recipe does, and prints a JSON object.

It has no activation checkpointing and saves no checkpoints. Its time leaves out its imports.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from common import ROOT, positive

RECIPE = json.loads((ROOT / "configs/smollm2-dpo.json").read_text())
TRAIN = RECIPE["train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True, help="the pairs, as JSON Lines")
    parser.add_argument("--held-out", type=Path, help="pairs to validate on at the end")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch", type=positive, required=True, help="the pairs of a micro-batch")
    parser.add_argument("--threads", type=positive, required=True)
    parser.add_argument("--bf16", action="store_true", help="use bf16 weights and autocast")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    def read(path: Path) -> Dataset:
        return Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])

    start = time.perf_counter()
    config = DPOConfig(
        output_dir=args.out,
        beta=TRAIN["objective"]["beta"],
        num_train_epochs=TRAIN["epochs"],
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        gradient_accumulation_steps=TRAIN["batch"] * TRAIN["accumulate"] // args.batch,
        learning_rate=TRAIN["optimizer"]["lr"],
        adam_beta1=TRAIN["optimizer"]["betas"][0],
        adam_beta2=TRAIN["optimizer"]["betas"][1],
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
    lora = RECIPE["model"]["lora"]
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.bfloat16 if args.bf16 else torch.float32
        ),
        args=config,
        train_dataset=read(args.data),
        eval_dataset=read(args.held_out) if args.held_out else None,
        processing_class=AutoTokenizer.from_pretrained(args.model),
        peft_config=LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.save_model()
    result = {}
    if args.held_out:
        loss = trainer.evaluate()["eval_loss"]
        result = {"loss": loss, "accuracy": trainer.state.log_history[-1]["eval_rewards/accuracies"]}
    print(json.dumps(result | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
