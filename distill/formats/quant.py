"""Each quantisation that we can write has one record here."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from distill.util.errors import DistillError


@dataclass(frozen=True)
class Quant:
    """This is one of llama.cpp's presets. Most of its weights have `type`."""

    name: str
    type: Type

    @property
    def block(self) -> int:
        """A matrix's width must divide by this."""
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def bytes_per_weight(self) -> float:
        return GGML_QUANT_SIZES[self.type][1] / self.block

    @property
    def is_k_quant(self) -> bool:
        return self.block == K_BLOCK


BLOCK = 32
K_BLOCK = 256
# The gguf package can write these types without llama.cpp.
WRITABLE = (Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_0, Type.Q4_0)

QUANTS = {
    quant.name: quant
    for quant in (
        *(Quant(t.name, t) for t in (Type.F32, Type.F16, Type.Q8_0, Type.Q5_0, Type.Q4_0)),
        Quant("Q6_K", Type.Q6_K),
        *(Quant(name, Type.Q5_K) for name in ("Q5_K_M", "Q5_K_S")),
        *(Quant(name, Type.Q4_K) for name in ("Q4_K_M", "Q4_K_S")),
        *(Quant(name, Type.Q3_K) for name in ("Q3_K_L", "Q3_K_M", "Q3_K_S")),
        Quant("Q2_K", Type.Q2_K),
    )
}
Q8_0 = QUANTS["Q8_0"]
Q4_0 = QUANTS["Q4_0"]


def quant_named(name: str) -> Quant:
    if name.upper() not in QUANTS:
        raise DistillError(f"--quant {name} is unknown. Use one of: {', '.join(QUANTS)}.")
    return QUANTS[name.upper()]
