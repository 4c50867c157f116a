"""These are the ways to quantise a student that export tries, and that the plan allows time for."""

from dataclasses import dataclass, replace
from math import inf

from gguf import GGMLQuantizationType

from distill.formats.quant import BLOCK, K_BLOCK, Q4_0, Q8_0, QUANTS, Quant
from distill.methods.method import Candidate

_HEAD_TOKENS = 16384
_MOST_TRIED = 4 * 10**9  # A student with more parameters gets only one option.
_MOST_ROUNDED = 8 * 10**8  # parameters; rounding holds several copies of them


@dataclass(frozen=True)
class QuantOption:
    body: Quant
    head: Quant
    head_tokens: int = 0  # Zero keeps all of them.
    own_vocabulary: bool = False  # It is a donor, in its own tokens.
    rounded: bool = False
    start: bool = False  # It is the draft that the run started from.

    @property
    def key(self) -> str:
        """Stored choices hash this, so it must never change."""
        fields = f"body={self.body.name!r}, head={self.head.name!r}"
        own = ", own_vocabulary=True" if self.own_vocabulary else ""
        rounded = ", rounded=True" if self.rounded else ""
        start = ", start=True" if self.start else ""
        return f"Packing({fields}, head_tokens={self.head_tokens}{own}{rounded}{start})"


def can_round(candidate: Candidate, quant: Quant | None) -> bool:
    """Says whether the student can be fitted to its grids. Any other is rounded to the nearest."""
    shape = candidate.shape
    widths = (dims[1] for dims in shape.block_tensors().values() if len(dims) == 2)
    suits = not shape.experts and all(width % BLOCK == 0 for width in widths)
    small = shape.parameters <= _MOST_ROUNDED
    return candidate.method.rounded and quant in (None, Q4_0) and suits and small


def has_room(candidate: Candidate, memory: int | None) -> bool:
    """Says whether several options can be tried, since all are loaded at once."""
    return candidate.shape.parameters <= min((memory or inf) / 16, _MOST_TRIED)


def quant_options(
    candidate: Candidate, quant: Quant | None, memory: int | None, rounded: bool
) -> list[QuantOption]:
    """The most faithful comes first. A `quant` that the user chose leaves only trimming open."""
    shape = candidate.shape
    capabilities = candidate.family.capabilities
    if quant:
        whole = [QuantOption(quant, quant, rounded=rounded)]
    elif rounded:
        whole = [QuantOption(Q8_0, Q8_0), QuantOption(Q4_0, Q8_0, rounded=True)]
    else:
        whole = [QuantOption(body, head) for body in (Q8_0, Q4_0) for head in (Q8_0, Q4_0)]
        widths = [dims[1] for dims in shape.tensors().values() if len(dims) == 2]
        if capabilities.loads and all(width % K_BLOCK == 0 for width in widths):
            whole.append(QuantOption(QUANTS["Q4_K_S"], Quant("Q4_K", GGMLQuantizationType.Q4_K)))
    if not has_room(candidate, memory):
        return whole[:1]
    if not capabilities.trimmable or shape.vocab < 2 * _HEAD_TOKENS:
        return whole
    # A trimmed head is small, so its type matters little for speed.
    trimmable = [option for option in whole if quant or option.head == Q8_0]
    trimmed = [replace(option, head_tokens=_HEAD_TOKENS) for option in trimmable]
    return whole[:1] + trimmed[-1:] if rounded else whole + trimmed
