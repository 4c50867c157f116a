"""An EAGLE-3 head has the shape and the tensor names of one Llama block, with a few additions."""

from dataclasses import dataclass

from gguf import GGUFValue, GGUFValueType

from distill.families import llama
from distill.families.family import Capabilities, Config, Family, Stored, module
from distill.families.shape import HeadShape, Shape, head_fields
from distill.formats.gguf_file import Dims, GGUFFile, Metadata
from distill.formats.quant import BLOCK
from distill.methods.head import draft_vocab, head_size, tapped_layers


@dataclass(frozen=True, kw_only=True)
class Eagle3Shape(HeadShape):
    norm_before_residual: bool = True
    norm_before_fc: bool = True

    def block_tensors(self) -> dict[str, Dims]:
        """Attention reads the token's embedding beside the state."""
        tensors = super().block_tensors() | {"state_norm.weight": (self.hidden,)}
        return tensors | {
            f"{x}.weight": (tensors[f"{x}.weight"][0], 2 * self.hidden) for x in "qkv"
        }

    def outer_tensors(self) -> dict[str, Dims]:
        tensors = super().outer_tensors() | {"fc.weight": (self.hidden, self.features)}
        return tensors | ({"fc_norm.weight": (self.features,)} if self.norm_before_fc else {})

    def metadata(self) -> Metadata:
        """Gives its GGUF keys beyond those that every family has."""
        layers = GGUFValue(list(self.target_layers), GGUFValueType.ARRAY, GGUFValueType.INT32)
        return {
            "eagle3.target_layers": layers,
            "eagle3.target_hidden_size": GGUFValue(self.target_hidden, GGUFValueType.UINT32),
            "eagle3.norm_before_residual": GGUFValue(self.norm_before_residual, GGUFValueType.BOOL),
            "eagle3.norm_before_fc": GGUFValue(self.norm_before_fc, GGUFValueType.BOOL),
        }


def shape_for(teacher: Shape) -> Eagle3Shape:
    """It is no wider than a short run can train, unless the teacher is far wider."""
    size = head_size(teacher)
    heads = max(-(-min(teacher.hidden, max(1024, teacher.hidden // 2)) // size), 2)
    hidden = heads * size
    return Eagle3Shape(
        layers=1,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=size,
        ffn=3 * hidden // 2 // BLOCK * BLOCK,
        vocab=teacher.vocab,
        context=teacher.context,
        norm_eps=1e-6,
        tied=False,
        # Most pairs then barely turn, and can match tokens at any distance.
        rope={"rope_type": "default", "rope_theta": 1e12},
        target_hidden=teacher.hidden,
        target_layers=tapped_layers(teacher),
        draft_vocab=draft_vocab(teacher),
    )


def _read_config(config: Config) -> Shape:
    return Eagle3Shape(
        **vars(llama.read_config(config)),
        target_hidden=config["target_hidden_size"],
        target_layers=tuple(config["eagle_aux_hidden_state_layer_ids"]),
        draft_vocab=config["draft_vocab_size"],
    )


def _read_head(block: Shape, file: GGUFFile) -> Shape:
    flags = ("norm_before_residual", "norm_before_fc")
    return Eagle3Shape(**head_fields(file, block), **{x: file.setting(x, False) for x in flags})


def _write_config(shape: Shape) -> Config:
    assert isinstance(shape, Eagle3Shape)
    return llama.write_config(shape, "llama") | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "target_hidden_size": shape.target_hidden,
        "eagle_aux_hidden_state_layer_ids": list(shape.target_layers),
        "draft_vocab_size": shape.draft_vocab,
        "norm_before_residual": shape.norm_before_residual,
        "norm_before_fc": shape.norm_before_fc,
    }


HF_MODULES = [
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
        *llama.gguf_modules(shape),
        module("enc.output_norm", "fc_norm"),
        module("fc", "fc"),
        module("blk.{}.attn_norm_2", "state_norm"),
    ]


FAMILY = Family(
    name="eagle3",
    model_types=(),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: HF_MODULES,
    gguf_modules=_gguf_modules,
    capabilities=Capabilities(),
    free_heads=True,
    read_head=_read_head,
)
