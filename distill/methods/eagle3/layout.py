"""An EAGLE-3 head (arXiv 2503.01840): one Llama block that reads a target's hidden states."""

from dataclasses import dataclass

from gguf import GGUFValue, GGUFValueType

from distill.families import llama
from distill.families.family import Config, Family, Stored, module
from distill.families.shape import Shape
from distill.formats.gguf_file import Dims, Metadata
from distill.util.errors import DistillError

DRAFT_IDS = "d2t"  # each head row's token: in a GGUF its id, in a folder its id less the row's


@dataclass(frozen=True, kw_only=True)
class HeadShape(Shape):
    target_hidden: int
    target_layers: tuple[int, ...]  # whose inputs it reads
    draft_vocab: int

    @property
    def features(self) -> int:
        return len(self.target_layers) * self.target_hidden

    def block_tensors(self) -> dict[str, Dims]:
        """Attention reads the token's embedding beside the state."""
        tensors = super().block_tensors() | {"state_norm.weight": (self.hidden,)}
        return tensors | {
            f"{x}.weight": (tensors[f"{x}.weight"][0], 2 * self.hidden) for x in "qkv"
        }

    def outer_tensors(self) -> dict[str, Dims]:
        return super().outer_tensors() | {
            "fc_norm.weight": (self.features,),
            "fc.weight": (self.hidden, self.features),
            "head.weight": (self.draft_vocab, self.hidden),
        }

    def metadata(self) -> Metadata:
        """Beyond the keys that every family has."""
        layers = GGUFValue(list(self.target_layers), GGUFValueType.ARRAY, GGUFValueType.INT32)
        return {
            "eagle3.target_layers": layers,
            "eagle3.target_hidden_size": GGUFValue(self.target_hidden, GGUFValueType.UINT32),
            "eagle3.norm_before_residual": GGUFValue(True, GGUFValueType.BOOL),
            "eagle3.norm_before_fc": GGUFValue(True, GGUFValueType.BOOL),
        }


def is_head(config: Config) -> bool:
    return "draft_vocab_size" in config


def _read_config(config: Config) -> Shape:
    if not (config.get("norm_before_residual") and config.get("norm_before_fc")):
        raise DistillError(
            "it is an EAGLE-3 head of another layout than ours. Convert it with llama.cpp's "
            "convert_hf_to_gguf.py --target-model-dir, and give the GGUF."
        )
    return HeadShape(
        **vars(llama.read_config(config)),
        target_hidden=config["target_hidden_size"],
        target_layers=tuple(config["eagle_aux_hidden_state_layer_ids"]),
        draft_vocab=config["draft_vocab_size"],
    )


def _write_config(shape: Shape) -> Config:
    assert isinstance(shape, HeadShape)
    return llama.write_config(shape, "llama") | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "target_hidden_size": shape.target_hidden,
        "eagle_aux_hidden_state_layer_ids": list(shape.target_layers),
        "draft_vocab_size": shape.draft_vocab,
        "norm_before_residual": True,
        "norm_before_fc": True,
    }


_HF_MODULES = [
    module("embed_tokens", "embed"),
    module("input_norm", "fc_norm"),
    module("fc", "fc"),
    module("norm", "norm"),
    module("lm_head", "head"),
    module("midlayer.input_layernorm", "attn_norm"),
    module("midlayer.hidden_norm", "state_norm"),
    module("midlayer.post_attention_layernorm", "ffn_norm"),
    *(module(f"midlayer.self_attn.{name}_proj", name) for name in "qkvo"),
    *(module(f"midlayer.mlp.{name}_proj", name) for name in ("gate", "up", "down")),
]


def _gguf_modules(shape: Shape) -> list[Stored]:
    return [
        *llama.LLAMA.gguf_modules(shape),
        module("enc.output_norm", "fc_norm"),
        module("fc", "fc"),
        module("blk.{}.attn_norm_2", "state_norm"),
    ]


EAGLE3 = Family(
    name="eagle3",
    model_types=(),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: _HF_MODULES,
    gguf_modules=_gguf_modules,
    free_heads=True,
)
