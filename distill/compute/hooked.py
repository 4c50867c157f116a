"""Gives a transformers model our attention. Its own would wait for the device, to find samples."""

from collections.abc import Callable
from math import isclose
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging

# It takes a layer, q, k and v as [tokens, heads, head size], and a window, where 0 is none.
Attend = Callable[[int, Tensor, Tensor, Tensor, int], Tensor]

_NAME = "draftsmith"


def load_hooked(folder: Path, **options: Any) -> Any:
    """Each of its passes takes one row of tokens, after a call of `attend_with`."""
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=_NAME, **options)


def attend_with(model: Any, attend: Attend) -> None:
    """It goes by way of the config, since Falcon passes no keywords down to its attention."""
    model.config.attend = attend


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    layer: Any = module
    if not isclose(gain := options["scaling"] * q.shape[-1] ** 0.5, 1):
        q = q * gain
    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))
    heads = layer.config.attend(layer.layer_idx, q, k, v, options.get("sliding_window") or 0)
    return heads.to(v.dtype)[None], None


AttentionInterface.register(_NAME, _attention)
