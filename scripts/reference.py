"""What transformers computes in f32, as the reference for mila's results."""

from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, logging

from common import Loss, require

LONGEST_WINDOW = 128

logging.disable_progress_bar()


class Reference:
    """A model and its tokenizer. The checkpoint must hold exactly the weights that the model has."""

    def __init__(self, source: str | Path, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        # The default kernel for experts refuses sizes that are not multiples of 16 bytes.
        self.model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        problems = {kind: names for kind, names in report.items() if names}
        require(not problems, f"transformers did not load it cleanly: {problems}")
        self.model.requires_grad_(False)

    def loss(self, text: str) -> Loss:
        """The mean loss, in the windows that `mila eval` uses."""
        sequence = min(LONGEST_WINDOW, self.model.config.max_position_embeddings)
        ids = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        total = 0.0
        for inputs, targets in zip(ids[:-1].split(sequence), ids[1:].split(sequence), strict=True):
            logits = self.model(inputs[None], use_cache=False).logits[0]
            total += F.cross_entropy(logits, targets, reduction="sum").item()
        return Loss(total / (len(ids) - 1), len(ids) - 1, sequence)

    def greedy(self, prompt: str, count: int) -> list[int]:
        """The likeliest continuation. Unlike `generate`, it ignores the model's generation settings."""
        pending = self.tokenizer.encode(prompt)
        cache = None
        ids: list[int] = []
        for _ in range(count):
            output = self.model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
            pending = [int(output.logits[0, -1].argmax())]
            cache = output.past_key_values
            ids += pending
        return ids
