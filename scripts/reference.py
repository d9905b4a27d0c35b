"""What transformers computes in f32, as the reference for mila's results."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from common import Mila, require

LONGEST_WINDOW = 128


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

    def loss(self, text: str, sequence: int) -> tuple[float, int]:
        """The mean loss and the number of predicted tokens, in the windows that `mila eval` uses."""
        ids = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        total = 0.0
        for inputs, targets in zip(ids[:-1].split(sequence), ids[1:].split(sequence), strict=True):
            logits = self.model(inputs[None], use_cache=False).logits[0]
            total += F.cross_entropy(logits, targets, reduction="sum").item()
        return total / (len(ids) - 1), len(ids) - 1

    def greedy(self, prompt: str, count: int) -> list[int]:
        """The likeliest continuation. Unlike `generate`, it ignores the model's generation settings."""
        pending, cache = self.tokenizer.encode(prompt), None
        ids: list[int] = []
        for _ in range(count):
            output = self.model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
            pending, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
            ids += pending
        return ids


def compare_loss(mila: Mila, model: str | Path, reference: Reference, text: str, tolerance: float) -> str:
    """Requires `mila eval MODEL` to agree with the reference on `text`, and says how closely it does."""
    sequence = min(LONGEST_WINDOW, reference.model.config.max_position_embeddings)
    with TemporaryDirectory() as folder:
        data = Path(folder, "text.txt")
        data.write_bytes(text.encode())
        ours = mila("eval", model, "--data", data, "--sequence", sequence, "--weights", "f32").json()
    loss, tokens = reference.loss(text, sequence)
    require(ours["tokens"] == tokens, f"mila predicts {ours['tokens']} tokens and transformers {tokens}")
    summary = f"loss {ours['loss']:.6f} against transformers' {loss:.6f} over {tokens} tokens"
    require(abs(ours["loss"] - loss) <= tolerance, f"{summary}, which is not within {tolerance:g}")
    return summary
