"""A block draft is a few Qwen3 blocks of the target's width.

DSpark adds a Markov head and a confidence head. DFlash 2 adds convolutions and a selector.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from gguf import GGUFValue, GGUFValueType

from distill.families import llama
from distill.families.family import Capabilities, Config, Family, Stored, module
from distill.families.qwen3 import QWEN3
from distill.families.rope import read_rope
from distill.families.shape import MASK_TOKEN, HeadShape, Shape, head_fields
from distill.formats.gguf_file import Dims, GGUFFile, Metadata
from distill.formats.quant import BLOCK
from distill.methods.head import draft_vocab, head_size, tapped_layers
from distill.util.errors import Unsupported

WINDOW = 16  # of our first layer, which fetches the target's last state
OURS = "draftsmith_version"
SECTIONS = "rope.dimension_sections"
# A published draft may have these. Each has its key in a GGUF, and its name and type in a config.
SETTINGS = {
    "embedding_scale": ("input_embedding_scale", float),
    "attention.value_scale": ("attention_value_scale", float),
    "logit_scale": ("output_multiplier", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "conv_kernel_size": ("conv_kernel_size", int),
    "conv_group_size": ("conv_group_size", int),
    "selector_rank": ("selector_rank", int),
    "selector_top_k": ("selector_top_k", int),
}

_PLACES = 7
_RANK = 256
_UNREAD_KEYS = ("attention.scale", "attention.rope_pattern", "attention.kv_lora_rank")


@dataclass(frozen=True, kw_only=True)
class BlockShape(HeadShape):
    places: int  # in a block
    mask: int  # the token in all of them but the first
    rank: int  # of the Markov head, if it has one
    has_confidence: bool = True
    causal: bool = True  # A short block then gives the first guesses of a long one.
    from_anchor: bool = True  # The first place gives a guess too.
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # by GGUF key

    def block_tensors(self) -> dict[str, Dims]:
        tensors = super().block_tensors()
        if taps := 2 * self.settings.get("conv_kernel_size", 0):  # before and after a sublayer
            groups = self.hidden // self.settings["conv_group_size"]
            for part in ("attn", "ffn"):
                tensors[f"{part}_kernel.weight"] = taps, self.hidden
                tensors[f"{part}_conv.weight"] = taps * groups, self.hidden
        return tensors

    def outer_tensors(self) -> dict[str, Dims]:
        tensors = super().outer_tensors()
        tensors["fc.weight"] = self.hidden, self.features
        tensors["context_norm.weight"] = (self.hidden,)
        if self.rank:
            tensors["markov_embed.weight"] = self.vocab, self.rank
            tensors["markov_head.weight"] = self.draft_vocab, self.rank
        if self.has_confidence:
            tensors |= {"confidence.weight": (1, self.hidden + self.rank), "confidence.bias": (1,)}
        if rank := self.settings.get("selector_rank"):
            tensors["selector.weight"] = rank, self.hidden
            tensors["before_embed.weight"] = tensors["after_embed.weight"] = self.vocab, rank
        return tensors

    def metadata(self) -> Metadata:
        return {MASK_TOKEN: GGUFValue(self.mask, GGUFValueType.UINT32)}


def shape_for(teacher: Shape) -> BlockShape:
    size = head_size(teacher)
    heads = max(-(-teacher.hidden // size), 2)
    return BlockShape(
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
        mask=teacher.vocab - 1,  # It has an embedding of its own, so any rare token will do.
        rank=min(_RANK, size),
    )


def _read_head(block: Shape, file: GGUFFile) -> Shape:
    unread = [key for key in _UNREAD_KEYS if file.setting(key)]
    if unread := unread or ["hidden_activation"] * (
        file.setting("hidden_activation", "silu") != "silu"
    ):
        raise Unsupported(f"we can't train a block draft that sets {unread[0]}.")
    if window := file.setting("attention.sliding_window", 0):
        is_local = file.setting("attention.sliding_window_pattern")
        block = replace(block, window=window, global_pattern=tuple(not own for own in is_local))
    markov = file.tensors.get("markov_w1.weight")
    return BlockShape(
        **head_fields(file, replace(block, qk_norm=True)),
        places=file.setting("block_size", 16),
        mask=file.metadata[MASK_TOKEN].value,
        rank=markov.dims[1] if markov else 0,
        has_confidence="conf_proj.weight" in file.tensors,
        causal=file.setting("attention.causal", False),
        from_anchor=bool(markov) and file.setting("sample_from_anchor", True),
        settings={key: file.setting(key) for key in (*SETTINGS, SECTIONS) if file.setting(key)},
    )


def _write_keys(shape: Shape) -> Config:
    assert isinstance(shape, BlockShape)
    keys = shape.settings | {
        "target_layers": list(shape.target_layers),
        "block_size": shape.places,
        "attention.causal": shape.causal,
    }
    if shape.rank:
        keys["sample_from_anchor"] = shape.from_anchor
        keys["has_confidence_head"] = shape.has_confidence
    if shape.window:
        is_local = [not shape.is_global(layer) for layer in range(shape.layers)]
        keys["attention.sliding_window"] = shape.window
        keys["attention.sliding_window_pattern"] = is_local
    return keys


def read_config(config: Config) -> Shape:
    """Reads DeepSpec's and z-lab's. It takes the draft to have every table that one can."""
    own = config | config.get("dflash_config", {})
    rope = read_rope(config, takes_llama3=True, takes_partial=True)
    block = replace(llama.read_config(config), rope=rope, qk_norm=True, tied=False)
    window = own.get("swa_window_size") or own.get("sliding_window")
    if window and (own.get("use_sliding_window") or own.get("use_swa")):
        kinds = ["sliding_attention"] if own.get("use_swa") else config["layer_types"]
        pattern = tuple(kind != "sliding_attention" for kind in kinds)
        block = replace(block, window=window, global_pattern=pattern)
    return BlockShape(
        **vars(block),
        target_hidden=block.hidden,
        target_layers=tuple(layer + 1 for layer in own["target_layer_ids"]),
        draft_vocab=config.get("draft_vocab_size") or block.vocab,
        places=own.get("block_size", 16),
        mask=int(own["mask_token_id"]),
        rank=config.get("markov_rank", 0),
        causal=bool(own.get("causal") if own.get("is_causal") is None else own["is_causal"]),
        from_anchor=own.get("sample_from_anchor", True),
        settings={key: kind(own[name]) for key, (name, kind) in SETTINGS.items() if own.get(name)},
    )


def _write_config(shape: Shape) -> Config:
    """It lists the layers whose outputs it reads, as DeepSpec's drafts do."""
    assert isinstance(shape, BlockShape)
    kinds = [("sliding", "full")[shape.is_global(layer)] for layer in range(shape.layers)]
    settings = {SETTINGS[key][0]: value for key, value in shape.settings.items() if key in SETTINGS}
    plain = "DFlash2DraftModel" if "selector_rank" in settings else "DFlashDraftModel"
    return QWEN3.write_config(shape) | {
        "architectures": ["Qwen3DSparkModel" if shape.rank else plain],
        "use_sliding_window": bool(shape.window),
        "sliding_window": shape.window or None,
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "is_causal": shape.causal,
        "sample_from_anchor": shape.from_anchor,
        "draft_vocab_size": shape.draft_vocab,
        "markov_rank": shape.rank,
        "dflash_config": settings
        | {
            "block_size": shape.places,
            "mask_token_id": shape.mask,
            "target_layer_ids": [layer - 1 for layer in shape.target_layers],
        },
        OURS: 1,
    }


_HF_MODULES = [
    module("fc", "fc"),
    module("hidden_norm", "context_norm"),
    module("markov_head.markov_w1", "markov_embed"),
    module("markov_head.markov_w2", "markov_head"),
    module("confidence_head.proj", "confidence"),
    module("candidate_selector.hidden_projection", "selector"),
    Stored("candidate_selector.predecessor_codebook", ("before_embed",), bare=True),
    Stored("candidate_selector.successor_codebook", ("after_embed",), bare=True),
    module("layers.{}.attention_conv.kernel_projection", "attn_conv"),
    module("layers.{}.mlp_conv.kernel_projection", "ffn_conv"),
    Stored("layers.{}.attention_conv.base_kernel", ("attn_kernel",), experts=2, bare=True),
    Stored("layers.{}.mlp_conv.base_kernel", ("ffn_kernel",), experts=2, bare=True),
]
_GGUF_MODULES = [
    module("fc", "fc"),
    module("enc.output_norm", "context_norm"),
    module("markov_w1", "markov_embed"),
    module("markov_w2", "markov_head"),
    module("conf_proj", "confidence"),
    module("selector_hidden", "selector"),
    module("selector_predecessor", "before_embed"),
    module("selector_successor", "after_embed"),
    *(module(f"blk.{{}}.{part}_conv_proj", f"{part}_conv") for part in ("attn", "ffn")),
    *(
        Stored(f"blk.{{}}.{part}_conv_base", (f"{part}_kernel",), experts=2, bare=True)
        for part in ("attn", "ffn")
    ),
]

FAMILY = Family(
    name="dflash",
    model_types=(),
    read_config=read_config,
    write_config=_write_config,
    hf_modules=lambda shape: [
        *(replace(own, name=own.name.removeprefix("model.")) for own in QWEN3.hf_modules(shape)),
        *_HF_MODULES,
    ],
    gguf_modules=lambda shape: [*QWEN3.gguf_modules(shape), *_GGUF_MODULES],
    capabilities=Capabilities(),
    free_heads=True,
    write_keys=_write_keys,
    read_head=_read_head,
)
