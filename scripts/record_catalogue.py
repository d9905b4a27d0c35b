"""Records what PyTorch gives for each sample of the catalogue, as tests/fixtures/catalogue.safetensors.

A sample's name and settings go to PyTorch as they are. Inputs and weights are f32 values, and PyTorch
computes in f64. For a sample NAME the file has NAME/input.N, NAME/before/KEY (its state dict), NAME/output,
NAME/output_grad, NAME/input_grad.N, NAME/grad/KEY and, if it has buffers, NAME/after/KEY and NAME/evaluation.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from common import ROOT

# Where a function of each element has a kink or could overflow.
EDGES = [0, 0.5, -0.5, 1, -1, 3, -3, 6, 100, -100]
GATES = {"GeGLU": nn.functional.gelu, "ReGLU": nn.functional.relu, "SwiGLU": nn.functional.silu}


def peer_of(sample: dict[str, Any]) -> Callable[..., Tensor]:
    name = sample["name"].split()[0]
    settings = {key: value for key, value in sample.get("settings", {}).items() if key != "soft_targets"}
    for key, value in settings.items():
        if isinstance(value, list):
            settings[key] = torch.tensor(value, dtype=torch.float64) if "weight" in key else tuple(value)
    if name in GATES:
        axis = settings.get("dim", -1)
        return lambda x: x.chunk(2, axis)[0] * GATES[name](x.chunk(2, axis)[1])
    if name == "Where":
        return lambda condition, a, b: torch.where(condition != 0, a, b)
    if name == "LogSoftmax":
        settings["dim"] = -1
    if hasattr(nn, name):
        module: Callable[..., Any] = getattr(nn, name)(**settings).double()
        return module
    return lambda *inputs: getattr(torch, name.lower())(*inputs, **settings)


def random(*shape: int) -> Tensor:
    return torch.randn(shape).double()


def input_of(spec: list[int] | dict[str, Any] | None) -> Tensor:
    if spec is None:
        x = (3 * torch.randn(2, 3, 8)).double()
        x.view(-1)[: len(EDGES)] = torch.tensor(EDGES)
        return x
    if isinstance(spec, list):
        return (3 * torch.randn(spec)).double()
    if "classes" in spec:
        return torch.randint(spec["classes"], spec["shape"])
    return (spec["from"] + (spec["to"] - spec["from"]) * torch.rand(spec["shape"])).double()


def record(sample: dict[str, Any]) -> dict[str, Tensor]:
    torch.manual_seed(zlib.crc32(sample["name"].encode()))
    peer = peer_of(sample)
    is_loss = sample["type"].endswith("_loss")
    module = peer if isinstance(peer, nn.Module) and not is_loss else nn.Identity()
    inputs = [input_of(spec) for spec in sample.get("inputs", [None])]
    for key, value in module.state_dict().items():
        if key == "running_var":
            value.copy_(0.5 + torch.rand(value.shape))
        else:
            value.copy_(random(*value.shape) if value.is_floating_point() else torch.tensor(3))
    tensors = {f"before/{key}": value.clone() for key, value in module.state_dict().items()}
    tensors |= {f"input.{index}": value.clone() for index, value in enumerate(inputs)}

    differentiated = [x.requires_grad_() for x in inputs[: 1 if is_loss else None] if x.is_floating_point()]
    output = torch.atleast_1d(peer(*inputs))
    tensors |= {"output": output, "output_grad": random(*output.shape)}
    output.backward(tensors["output_grad"])
    tensors |= {f"input_grad.{index}": x.grad for index, x in enumerate(differentiated) if x.grad is not None}
    tensors |= {f"grad/{key}": p.grad for key, p in module.named_parameters() if p.grad is not None}
    if dict(module.named_buffers()):
        tensors |= {f"after/{key}": value.clone() for key, value in module.named_buffers()}
        tensors["evaluation"] = module.eval()(*inputs)
    return {
        f"{sample['name']}/{key}": (value.float() if value.is_floating_point() else value)
        .detach()
        .contiguous()
        for key, value in tensors.items()
    }


def main() -> None:
    samples = json.loads((ROOT / "mila-nn/src/catalogue/samples.json").read_text())
    tensors = {key: value for sample in samples for key, value in record(sample).items()}
    save_file(tensors, ROOT / "tests/fixtures/catalogue.safetensors", {"torch": torch.__version__})
    print(f"recorded {len(samples)} samples")


if __name__ == "__main__":
    main()
