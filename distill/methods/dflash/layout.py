"""A DSpark draft is two Qwen3 blocks of the target's width, a Markov and a confidence head."""

from dataclasses import dataclass, replace

from gguf import GGUFValue, GGUFValueType

from distill.families import llama
from distill.families.family import Capabilities, Config, Family, module
from distill.families.qwen3 import QWEN3
from distill.families.shape import MASK_TOKEN, HeadShape, Shape
from distill.formats.gguf_file import Dims, Metadata
from distill.formats.quant import BLOCK
from distill.methods.head import draft_vocab, head_size, tapped_layers

WINDOW = 16  # of the first layer, which fetches the target's last state

_PLACES = 7
_RANK = 256
_OURS = "draftsmith_version"


@dataclass(frozen=True, kw_only=True)
class DSparkShape(HeadShape):
    """Its blocks are causal, so a short one gives the first guesses of a long one."""

    places: int  # in a block
    rank: int  # of the Markov head

    @property
    def mask(self) -> int:
        """It has an embedding of its own, so any token that is rarely written can be the mask."""
        return self.vocab - 1

    def outer_tensors(self) -> dict[str, Dims]:
        return super().outer_tensors() | {
            "fc.weight": (self.hidden, self.features),
            "context_norm.weight": (self.hidden,),
            "head.weight": (self.draft_vocab, self.hidden),
            "markov_embed.weight": (self.vocab, self.rank),
            "markov_head.weight": (self.draft_vocab, self.rank),
            "confidence.weight": (1, self.hidden + self.rank),
            "confidence.bias": (1,),
        }

    def metadata(self) -> Metadata:
        flags = ("attention.causal", "sample_from_anchor", "has_confidence_head")
        layers = GGUFValue(list(self.target_layers), GGUFValueType.ARRAY, GGUFValueType.INT32)
        return {f"dflash.{flag}": GGUFValue(True, GGUFValueType.BOOL) for flag in flags} | {
            "dflash.target_layers": layers,
            "dflash.block_size": GGUFValue(self.places, GGUFValueType.UINT32),
            MASK_TOKEN: GGUFValue(self.mask, GGUFValueType.UINT32),
        }


def shape_for(teacher: Shape) -> DSparkShape:
    size = head_size(teacher)
    heads = max(-(-teacher.hidden // size), 2)
    return DSparkShape(
        layers=2,
        hidden=teacher.hidden,
        heads=heads,
        kv_heads=heads,
        head_size=size,
        ffn=-(-3 * teacher.hidden // 2 // BLOCK) * BLOCK,
        vocab=teacher.vocab,
        context=teacher.context,
        norm_eps=1e-6,
        tied=False,
        # Most pairs then barely turn, and can match states at any distance.
        rope={"rope_type": "default", "rope_theta": 1e12},
        qk_norm=True,
        global_pattern=(False, True),
        window=WINDOW,
        target_hidden=teacher.hidden,
        target_layers=tapped_layers(teacher),
        draft_vocab=draft_vocab(teacher),
        places=_PLACES,
        rank=min(_RANK, size),
    )


def is_ours(config: Config) -> bool:
    return _OURS in config


def _read_config(config: Config) -> Shape:
    block = replace(
        llama.read_config(config),
        qk_norm=True,
        global_pattern=tuple(kind == "full_attention" for kind in config["layer_types"]),
        window=config["sliding_window"],
    )
    own = config["dflash_config"]
    return DSparkShape(
        **vars(block),
        target_hidden=block.hidden,
        target_layers=tuple(layer + 1 for layer in own["target_layer_ids"]),
        draft_vocab=config["draft_vocab_size"],
        places=own["block_size"],
        rank=config["markov_rank"],
    )


def _write_config(shape: Shape) -> Config:
    """It lists the layers whose outputs it reads, as DeepSpec's drafts do."""
    assert isinstance(shape, DSparkShape)
    kinds = [("sliding", "full")[shape.is_global(layer)] for layer in range(shape.layers)]
    return QWEN3.write_config(shape) | {
        "architectures": ["Qwen3DSparkModel"],
        "use_sliding_window": True,
        "sliding_window": shape.window,
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "is_causal": True,
        "draft_vocab_size": shape.draft_vocab,
        "markov_rank": shape.rank,
        "dflash_config": {
            "block_size": shape.places,
            "mask_token_id": shape.mask,
            "target_layer_ids": [layer - 1 for layer in shape.target_layers],
        },
        _OURS: 1,
    }


_HF_MODULES = [
    module("fc", "fc"),
    module("hidden_norm", "context_norm"),
    module("markov_head.markov_w1", "markov_embed"),
    module("markov_head.markov_w2", "markov_head"),
    module("confidence_head.proj", "confidence"),
]
_GGUF_MODULES = [
    module("fc", "fc"),
    module("enc.output_norm", "context_norm"),
    module("markov_w1", "markov_embed"),
    module("markov_w2", "markov_head"),
    module("conf_proj", "confidence"),
]

FAMILY = Family(
    name="dflash",
    model_types=(),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: [
        *(replace(own, name=own.name.removeprefix("model.")) for own in QWEN3.hf_modules(shape)),
        *_HF_MODULES,
    ],
    gguf_modules=lambda shape: [*QWEN3.gguf_modules(shape), *_GGUF_MODULES],
    capabilities=Capabilities(),
    free_heads=True,
    write_keys=lambda shape: {
        "attention.sliding_window": shape.window,
        "attention.sliding_window_pattern": [not shape.is_global(n) for n in range(shape.layers)],
    },
)
