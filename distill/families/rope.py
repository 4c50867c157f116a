"""Converts rotary position settings between transformers' form and llama.cpp's."""

import math
from itertools import product

import numpy as np

from distill.families.family import Config
from distill.util.errors import DistillError

# llama.cpp reads none of these from a file of our families, and always uses these values.
YARN_RAMP = {"beta_fast": 32, "beta_slow": 1, "truncate": True}

ROTARY_SHARE = "partial_rotary_factor"  # of each head

_TRAINED = "original_max_position_embeddings"
_PLAIN_KEYS = {"rope_type", "rope_theta", "factor", _TRAINED}


def read_rope(config: Config, *, takes_llama3: bool = False, takes_partial: bool = False) -> Config:
    """As in transformers, `rope_scaling` replaces all of `rope_parameters`, even its theta.

    Llama 3's scaling needs a tensor that llama.cpp loads only for some architectures.
    """
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope["rope_theta"] = float(rope.get("rope_theta") or config.get("rope_theta") or 10000)
    kind = rope["rope_type"]
    if kind in ("default", "dynamic"):  # dynamic scaling starts beyond the trained context
        share = (config | rope).get(ROTARY_SHARE) if takes_partial else None
        partial = {} if share in (None, 1) else {ROTARY_SHARE: share}
        return {"rope_type": "default", "rope_theta": rope["rope_theta"], **partial}
    kinds = ["llama3"] * takes_llama3 + ["linear", "yarn"]
    if kind not in kinds or (config | rope).get(ROTARY_SHARE) not in (None, 1):
        raise DistillError(
            f"the RoPE scaling {rope} is not supported for its architecture. "
            f"Use a model with none, or with one of: {', '.join(kinds)}."
        )
    if kind != "linear":
        context = config.get("max_position_embeddings", 2048)
        rope[_TRAINED] = config.get(_TRAINED) or rope.get(_TRAINED) or context
        rope["factor"] = rope["factor"] or context / rope[_TRAINED]
    if kind == "llama3":
        return rope
    plain = {key: value for key, value in rope.items() if key in _PLAIN_KEYS}
    return plain | _yarn_settings(rope) if kind == "yarn" else plain


def rotary_size(rope: Config, head_size: int) -> int:
    """RoPE turns so many of a head's first channels."""
    return int(head_size * rope.get(ROTARY_SHARE, 1))


def yarn_gain(factor: float, scale: float = 1) -> float:
    return 1 + 0.1 * scale * math.log(max(factor, 1))


def _yarn_settings(rope: Config) -> Config:
    """Keeps what transformers heeds, where it is not the default. It ignores `attn_factor`."""
    if unusual := [key for key, usual in YARN_RAMP.items() if rope.get(key) not in (None, usual)]:
        raise DistillError(
            f"llama.cpp ignores YaRN's {' and '.join(unusual)}, and so would run another model. "
            "If that is good enough, take them out of its config.json."
        )
    if rope.get("attention_factor") is not None:
        return {"attention_factor": float(rope["attention_factor"])}
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gains = [yarn_gain(rope["factor"], rope[key]) for key in ("mscale", "mscale_all_dim")]
        return {"attention_factor": gains[0] / gains[1]}
    return {}


def write_rope(rope: Config) -> Config:
    """Writes both spellings, so that transformers 4 and 5 and other readers agree."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    scaled = {} if rope["rope_type"] == "default" else {"rope_scaling": scaling}
    return {"rope_theta": rope["rope_theta"], **scaled}


def llama3_divisors(rope: Config, head_size: int) -> np.ndarray:
    """Gives what Llama 3 divides each frequency by, which is llama.cpp's `rope_freqs` tensor."""
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(np.float32)


def llama3_settings(divisors: np.ndarray, theta: float) -> Config:
    """Recovers the settings behind a `rope_freqs` tensor, which is all that a GGUF keeps."""
    for high, power in product((4, 2, 8, 16, 32), (13, *range(3, 21))):
        rope = {
            "rope_type": "llama3",
            "rope_theta": theta,
            "factor": float(divisors.max()),
            "low_freq_factor": 1.0,
            "high_freq_factor": float(high),
            "original_max_position_embeddings": 2**power,
        }
        if np.allclose(llama3_divisors(rope, 2 * len(divisors)), divisors, rtol=1e-3):
            return rope
    raise DistillError(
        "its rope_freqs tensor is not Llama 3's scaling. Use the model's transformers folder."
    )
