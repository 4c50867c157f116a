"""Each architecture that can be pruned, trained and converted has one record here."""

from distill.families.falcon import FALCON
from distill.families.family import Capabilities, Family
from distill.families.gemma3 import GEMMA3
from distill.families.gpt2 import GPT2
from distill.families.gptneox import GPTNEOX
from distill.families.granite import GRANITE, GRANITE_MOE
from distill.families.llama import LLAMA
from distill.families.qwen2 import QWEN2
from distill.families.qwen3 import QWEN3
from distill.families.qwen3_moe import QWEN3_MOE
from distill.families.smollm3 import SMOLLM3
from distill.util.errors import Unsupported

FAMILIES = (
    LLAMA,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    SMOLLM3,
    GRANITE,
    GRANITE_MOE,
    GEMMA3,
    FALCON,
    GPTNEOX,
    GPT2,
)

_BY_NAME = {family.name: family for family in FAMILIES}
_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def capabilities_of(architecture: str) -> Capabilities:
    return _BY_NAME[architecture].capabilities if architecture in _BY_NAME else Capabilities()


def folder_family(model_type: str) -> Family:
    return _found(_BY_TYPE, model_type)


def gguf_family(architecture: str) -> Family:
    return _found(_BY_NAME, architecture)


def _found(families: dict[str, Family], name: str) -> Family:
    if name not in families:
        raise Unsupported(
            f"its architecture, {name!r}, is not supported for cutting or converting, as "
            f"{', '.join(families)} are."
        )
    return families[name]
