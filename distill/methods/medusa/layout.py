"""Medusa heads have this shape, and these names for their tensors."""

from distill.families.family import GGUF_COMMON, Capabilities, Config, Family, module
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import Dims
from distill.formats.quant import BLOCK
from distill.methods.head import draft_vocab

_HEADS = 3
_SIZES = {
    "layers": "medusa_num_heads",
    "hidden": "hidden_size",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "context": "max_position_embeddings",
    "draft_vocab": "draft_vocab_size",
}


class MedusaShape(HeadShape):
    """A layer is a head. All of them share the tables."""

    def block_tensors(self) -> dict[str, Dims]:
        return {
            "linear.weight": (self.hidden, 2 * self.hidden),
            "up.weight": (self.ffn, 2 * self.hidden),
            "down.weight": (self.hidden, self.ffn),
        }

    def outer_tensors(self) -> dict[str, Dims]:
        return {
            "embed.weight": (self.vocab, self.hidden),
            "state_norm.weight": (self.hidden,),
            "state_norm.bias": (self.hidden,),
            "head.weight": (self.draft_vocab, self.hidden),
            "head.bias": (self.draft_vocab,),
        }


def shape_for(teacher: Shape) -> MedusaShape:
    return _shape(
        teacher.layers,
        layers=_HEADS,
        hidden=teacher.hidden,
        ffn=max(teacher.hidden // 2 // BLOCK, 1) * BLOCK,
        vocab=teacher.vocab,
        context=teacher.context,
        draft_vocab=draft_vocab(teacher),
    )


def _shape(target_depth: int, **sizes: int) -> MedusaShape:
    return MedusaShape(
        **{name: sizes[name] for name in _SIZES},  # type: ignore[arg-type]
        **dict.fromkeys(("heads", "kv_heads", "head_size"), 1),  # type: ignore[arg-type]
        norm_eps=1e-6,
        tied=False,
        target_hidden=sizes["hidden"],
        target_layers=(target_depth,),
    )


def _read_config(config: Config) -> Shape:
    sizes = {name: config[key] for name, key in _SIZES.items()}
    return _shape(config["target_num_hidden_layers"], **sizes)


def _write_config(shape: Shape) -> Config:
    assert isinstance(shape, MedusaShape)
    sizes = {key: getattr(shape, name) for name, key in _SIZES.items()}
    return {"model_type": "medusa", "target_num_hidden_layers": shape.target_layers[0], **sizes}


_STATE_NORM = module("state_norm", "state_norm")
_HF_MODULES = [
    module("embed_tokens", "embed"),
    module("lm_head", "head"),
    _STATE_NORM,
    *(module(f"heads.{{}}.{name}", name) for name in ("linear", "up", "down")),
]

FAMILY = Family(
    name="medusa",
    model_types=(),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: _HF_MODULES,
    gguf_modules=lambda shape: [*GGUF_COMMON, _STATE_NORM, module("blk.{}.linear", "linear")],
    capabilities=Capabilities(loads=False),
)
