"""A `Shape` describes a decoder-only transformer without reference to any file format."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

from distill.formats.gguf_file import Dims, GGUFFile, Metadata
from distill.formats.record import ShapeSummary

# A head has this tensor. It gives each output row's token: in a folder, less the row's number.
DRAFT_IDS = "d2t"
MASK_TOKEN = "tokenizer.ggml.mask_token_id"  # A block draft has its own.
MOST_LAYERS = 4096
TABLES = {"embed.weight": "token_embd.weight", "head.weight": "output.weight"}  # in a GGUF


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab: int
    context: int
    norm_eps: float
    tied: bool
    # transformers' `rope_parameters`; empty where positions are a learned table.
    rope: dict[str, Any] = field(default_factory=dict, hash=False)
    gated: bool = True  # SwiGLU, else GELU
    gelu_gate: bool = False  # GeGLU in place of SwiGLU
    layer_norm: bool = False  # LayerNorm with a bias, else RMSNorm
    parallel: bool = False  # attention and FFN both read the block's input
    shared_norm: bool = False  # ... through one norm
    qk_norm: bool = False
    post_norms: bool = False  # Attention's and the FFN's outputs are normalised too.
    biased: tuple[str, ...] = ()  # the linear maps that have a bias
    experts: int = 0  # Each is an FFN of the size `ffn`.
    used_experts: int = 0
    # These say in turn whether a layer is global, and sees all of the context, or local.
    global_pattern: tuple[bool, ...] = (True,)
    global_rope: bool = True
    local_rope: dict[str, Any] = field(default_factory=dict, hash=False)  # if not `rope`
    window: int = 0  # of a local layer, if it has one
    recurrent_state: int = 0  # floats for each sequence
    # A file's settings that scale a tensor's effect. Our tensors have them multiplied in.
    multipliers: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def group(self) -> int:
        """Counts the query heads for each KV head."""
        return self.heads // self.kv_heads

    def is_global(self, layer: int) -> bool:
        return self.global_pattern[layer % len(self.global_pattern)]

    @property
    def has_free_pattern(self) -> bool:
        """Files list which layers have a window. llama.cpp fixes any other pattern."""
        return self.window > 0

    @property
    def period(self) -> int:
        """Layers keep their kinds only if they are dropped so many at a time."""
        return 1 if self.has_free_pattern else len(self.global_pattern)

    def rope_at(self, layer: int) -> dict[str, Any]:
        if self.is_global(layer):
            return self.rope if self.global_rope else {}
        return self.local_rope or self.rope

    def window_at(self, layer: int) -> int:
        return 0 if self.is_global(layer) else self.window

    def block_tensors(self) -> dict[str, Dims]:
        """Lists one block's tensors. Matrices are [out, in]."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        linears = {
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            "o": (self.hidden, queries),
        }
        for suffix in [f"_{expert}" for expert in range(self.experts)] or [""]:
            if self.gated:
                linears[f"gate{suffix}"] = self.ffn, self.hidden
            linears[f"up{suffix}"] = self.ffn, self.hidden
            linears[f"down{suffix}"] = self.hidden, self.ffn
        if self.experts:
            linears["router"] = self.experts, self.hidden
        tensors = self._norm("attn_norm") | ({} if self.shared_norm else self._norm("ffn_norm"))
        tensors |= {f"{name}.weight": dims for name, dims in linears.items()}
        tensors |= {f"{name}.bias": linears[name][:1] for name in self.biased}
        if self.qk_norm:
            tensors |= dict.fromkeys(("q_norm.weight", "k_norm.weight"), (self.head_size,))
        if self.post_norms:
            tensors |= self._norm("o_norm") | self._norm("down_norm")
        return tensors

    def outer_tensors(self) -> dict[str, Dims]:
        """Lists the tensors before and after the blocks."""
        tensors = {"embed.weight": (self.vocab, self.hidden), **self._norm("norm")}
        if not self.rope:
            tensors["positions.weight"] = (self.context, self.hidden)
        if not self.tied:
            tensors["head.weight"] = (self.vocab, self.hidden)
        return tensors

    def tensors(self) -> dict[str, Dims]:
        block = self.block_tensors()
        return self.outer_tensors() | {
            f"{layer}.{name}": dims for layer in range(self.layers) for name, dims in block.items()
        }

    @property
    def block_parameters(self) -> int:
        return sum(map(prod, self.block_tensors().values()))

    @property
    def outer_parameters(self) -> int:
        return sum(map(prod, self.outer_tensors().values()))

    @property
    def parameters(self) -> int:
        return self.outer_parameters + self.layers * self.block_parameters

    @property
    def active_parameters(self) -> int:
        """Leaves out the experts that a token does not use."""
        idle = self.experts - self.used_experts
        return self.parameters - self.layers * idle * 3 * self.ffn * self.hidden

    @property
    def largest_tensor(self) -> int:
        """A file may stack all of a layer's experts."""
        sizes = map(prod, (self.outer_tensors() | self.block_tensors()).values())
        return max(*sizes, 2 * self.experts * self.ffn * self.hidden)

    @property
    def ffn_norm(self) -> str:
        return "attn_norm" if self.shared_norm else "ffn_norm"

    def summary(self) -> ShapeSummary:
        names = ("parameters", "layers", "hidden", "heads", "kv_heads", "ffn")
        optional = ("experts",) * bool(self.experts)
        return ShapeSummary(**{name: getattr(self, name) for name in (*names, *optional)})

    def metadata(self) -> Metadata:
        """Gives its GGUF keys beyond those that every family has."""
        return {}

    def _norm(self, name: str) -> dict[str, Dims]:
        kinds = ("weight", "bias") if self.layer_norm else ("weight",)
        return {f"{name}.{kind}": (self.hidden,) for kind in kinds}


@dataclass(frozen=True, kw_only=True)
class HeadShape(Shape):
    """A head reads the inputs of `target_layers`, and scores only `draft_vocab` of the tokens."""

    target_hidden: int
    target_layers: tuple[int, ...]
    draft_vocab: int
    borrowed: tuple[str, ...] = ()  # It uses the target's own tables for these.

    @property
    def features(self) -> int:
        return len(self.target_layers) * self.target_hidden

    def outer_tensors(self) -> dict[str, Dims]:
        tensors = super().outer_tensors() | {"head.weight": (self.draft_vocab, self.hidden)}
        return {name: dims for name, dims in tensors.items() if name not in self.borrowed}


def head_fields(file: GGUFFile, block: Shape) -> dict[str, Any]:
    """Gives what every kind of head's GGUF says of its `HeadShape`, beside its `block`."""
    ids = file.tensors.get(DRAFT_IDS)
    return vars(block) | {
        "tied": False,
        "target_hidden": file.setting("target_hidden_size", block.hidden),
        "target_layers": tuple(file.setting("target_layers")),
        "draft_vocab": ids.dims[0] if ids else block.vocab,
        "borrowed": tuple(ours for ours, name in TABLES.items() if name not in file.tensors),
    }
