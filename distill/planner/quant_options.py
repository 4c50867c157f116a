"""These are the ways to quantise a student that export tries, and that the plan allows time for."""

from dataclasses import dataclass, replace
from math import inf

from gguf import GGMLQuantizationType

from distill.families.family import Family
from distill.families.shape import Shape
from distill.formats.quant import K_BLOCK, Q4_0, Q8_0, QUANTS, Quant
from distill.models.weights import Weights

_HEAD_TOKENS = 16384
_MOST_TRIED = 4 * 10**9  # A student with more parameters gets only one option.


@dataclass(frozen=True)
class QuantOption:
    body: Quant
    head: Quant
    head_tokens: int = 0  # Zero keeps all of them.
    own_vocabulary: bool = False  # It is the donor as it comes, and not the student.

    @property
    def key(self) -> str:
        """Stored choices hash this, so it must never change."""
        fields = f"body={self.body.name!r}, head={self.head.name!r}"
        own = ", own_vocabulary=True" if self.own_vocabulary else ""
        return f"Packing({fields}, head_tokens={self.head_tokens}{own})"


def donor_options(donor: Weights, quant: Quant | None, memory: int | None) -> list[QuantOption]:
    """Translated guesses are slow to judge, so few options are tried."""
    first, *others = quant_options(donor.family, donor.shape, quant, memory)
    kept = [first, *(option for option in others if option.head_tokens)]
    return [replace(option, own_vocabulary=True) for option in kept]


def quant_options(
    family: Family, shape: Shape, quant: Quant | None, memory: int | None
) -> list[QuantOption]:
    """The most faithful comes first. A `quant` that the user chose leaves only trimming open."""
    if quant:
        whole = [QuantOption(quant, quant)]
    else:
        whole = [QuantOption(body, head) for body in (Q8_0, Q4_0) for head in (Q8_0, Q4_0)]
        widths = [dims[1] for dims in shape.tensors().values() if len(dims) == 2]
        if family.capabilities.loads and all(width % K_BLOCK == 0 for width in widths):
            whole.append(QuantOption(QUANTS["Q4_K_S"], Quant("Q4_K", GGMLQuantizationType.Q4_K)))
    if shape.parameters > min((memory or inf) / 16, _MOST_TRIED):  # All are loaded at once.
        return whole[:1]
    if not family.capabilities.trimmable or shape.vocab < 2 * _HEAD_TOKENS:
        return whole
    # A trimmed head is small, so its type matters little for speed.
    trimmable = [option for option in whole if quant or option.head == Q8_0]
    return whole + [replace(option, head_tokens=_HEAD_TOKENS) for option in trimmable]
