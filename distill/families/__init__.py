"""Each architecture that can be pruned, trained and converted has one record here."""

from distill.families.falcon import FALCON
from distill.families.family import Capabilities, Family
from distill.families.gpt2 import GPT2
from distill.families.llama import LLAMA
from distill.families.qwen2 import QWEN2
from distill.families.qwen3 import QWEN3
from distill.util.errors import Unsupported

FAMILIES = (LLAMA, QWEN2, QWEN3, FALCON, GPT2)

_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
# We can run these, but not take them apart.
_OPAQUE = dict.fromkeys(("qwen3moe", "gpt-oss"), Capabilities(layer_inputs=True))


def capabilities_of(architecture: str) -> Capabilities:
    known = _OPAQUE | {family.name: family.capabilities for family in FAMILIES}
    return known.get(architecture, Capabilities())


def family_of(model_type: str) -> Family:
    if model_type not in _BY_TYPE:
        raise Unsupported(
            f"its architecture, {model_type!r}, is not supported for cutting or converting, as "
            f"{', '.join(_BY_TYPE)} are. A GGUF of it can still be served, measured, and given a "
            "draft with --student."
        )
    return _BY_TYPE[model_type]
