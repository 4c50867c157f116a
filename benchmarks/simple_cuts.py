"""The depth cuts that anyone could write, on transformers alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PENALTY = 0.3  # times the mean diagonal; it was the best of four
SKIPPED = 24  # tokens of each conversation, which are the template's


def drop(teacher: Path, gap: range, out: Path, chat: list[list[int]] | None = None) -> Path:
    """With `chat`, the FFN before the gap is fitted to add what the gap added."""
    model = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32)
    if chat:
        _fit(model.model, gap, chat)
    del model.model.layers[gap.start : gap.stop]
    model.config.num_hidden_layers -= len(gap)
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(out)
    return out


@torch.no_grad()
def _fit(model: Any, gap: range, chat: list[list[int]]) -> None:
    down = model.layers[gap.start - 1].mlp.down_proj
    neurons: list[torch.Tensor] = []
    before: list[torch.Tensor] = []
    after: list[torch.Tensor] = []
    down.register_forward_pre_hook(lambda _, inputs: neurons.append(inputs[0][0, SKIPPED:]))
    for kept, layer in ((before, gap.start - 1), (after, gap.stop - 1)):
        model.layers[layer].register_forward_hook(
            lambda _, inputs, output, kept=kept: kept.append(output[0, SKIPPED:])
        )
    for tokens in chat:
        model(torch.tensor([tokens]), use_cache=False)
    x = torch.cat(neurons)
    gram = (x.T @ x).double()
    gram.diagonal().add_(PENALTY * gram.diagonal().mean())
    products = x.T @ (torch.cat(after) - torch.cat(before))
    down.weight += torch.linalg.solve(gram, products.double()).T
