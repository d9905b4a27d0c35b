"""lm-evaluation-harness's side of bench_scores.py: scores a multiple-choice file, and prints a JSON object.

Each record has `query`, `choices` and `gold`. Nothing is put between a query and a choice.
"""

import argparse
import json
import time
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

from common import positive


def score(model: Any, data: str, **options: Any) -> dict[str, float]:
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    found = simple_evaluate(model, tasks=[task], log_samples=False, **options)["results"]["quiz"]
    return {"accuracy": found["acc,none"], "accuracy_norm": found["acc_norm,none"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--batch", type=positive, required=True)
    parser.add_argument("--threads", type=positive, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    start = time.perf_counter()
    scores = score(HFLM(args.model, device="cpu", dtype="float32", batch_size=args.batch), args.data)
    # The imports are left out of its time.
    print(json.dumps(scores | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
