"""Train, fine-tune and run small language models.

    model = mila.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.chat().say("Name a colour."))

The options are those of the `mila` command, whose messages name them as flags: `--max-tokens` is
`max_tokens=`, and `--set KEY=VALUE` is `set={"KEY": VALUE}`.
"""

from mila._chat import Chat, Reply
from mila._data import Data
from mila._model import Completion, LanguageModel, load
from mila._native import Error, __version__
from mila._options import Message, Prompt, Sampling
from mila._training import StopTraining, Trained, train

__all__ = [
    "Chat",
    "Completion",
    "Data",
    "Error",
    "LanguageModel",
    "Message",
    "Prompt",
    "Reply",
    "Sampling",
    "StopTraining",
    "Trained",
    "__version__",
    "load",
    "train",
]
