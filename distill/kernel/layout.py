"""The records that compiled code shares with ggml and with Python. An address is an int64."""

import numpy as np


def struct(addresses: str = "", **others: str) -> np.dtype:
    """Lays out int64 fields, and then the `others`."""
    return np.dtype([*((name, "i8") for name in addresses.split()), *others.items()], align=True)


def _numbered(name: str, count: int) -> dict[str, str]:
    return {f"{name}{n}": "i8" for n in range(count)}


# These follow ggml's version, so `distill.llamacpp.kernel` holds them to the loaded library.
OPERATIONS = {
    "NONE": 0,
    "MUL_MAT": 28,
    "MUL_MAT_ID": 29,
    "SOFT_MAX": 43,
    "FLASH_ATTN_EXT": 71,
    "CUSTOM": 93,
}
COMPUTED = 16  # This flag marks a node that will run.
TENSOR = struct(
    type="i4",
    buffer="i8",
    **_numbered("ne", 4),
    **_numbered("nb", 4),
    op="i4",
    op_params="V64",
    flags="i4",
    **_numbered("src", 10),
    view_src="i8",
    view_offs="i8",
    data="i8",
    name="S64",
    extra="i8",
    padding="i8",
)
# A custom operation's parameters. ggml reads the first three, and leaves room for ours.
PARAMETERS = struct(
    "operation tasks workspace panels quantise tile", inputs_are_ready="i2", group="i2",
    scale="f4", max_bias="f4", cap="f4",
)  # fmt: skip

# How to run the products of one matrix, or one form of attention. With no operation, ggml does.
ROUTE = struct("key operation panels quantise tile group")
ROUTES = 1 << 12

# One context's state.
WORKSPACE = struct(
    "threads team scratch scratch_bytes routes collect "
    "route_product route_attention reserve give_way "  # Python or the system runs these.
    "read_tokens read_choices read_type"  # What the scratch memory holds, quantised.
)
PACKING = struct("workspace weights panels")

LARGEST_GROUP = 96  # tokens
PHASES = 3  # An operation has at most so many.
COUNTER = 128  # bytes, so that each has a cache line of its own

_CODEBOOKS = "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
QUANTISED = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"),
    *(*_CODEBOOKS, "IQ4_NL", "IQ4_XS"),
)
FLOATS = "F32", "F16", "BF16"
CACHES = "F16", "Q8_0", "Q4_0"


def group_for(name: str, lanes: int) -> int:
    """So many tokens share one unpacking. More would outgrow the nearest cache.

    Looking up a codebook costs far more than that does.
    """
    return LARGEST_GROUP if name in _CODEBOOKS else 256 // lanes


def team_bytes(threads: int) -> int:
    return (1 + PHASES + threads * PHASES) * COUNTER
