"""Runs multi-token heads: one in the target's file, one in a file of its own, or an assistant."""

from collections.abc import Sequence
from copy import copy

import llama_cpp
import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import architectures
from distill.llamacpp.context import BATCH, Context, Row
from distill.llamacpp.head import PairContext
from distill.llamacpp.model import ASSISTANT, Model
from distill.llamacpp.states import NEXTN, Outline, outline_of
from distill.util.errors import WrongTarget

# A head's cache must be laid out as the target's is, since an assistant reads that very cache.
_SHARED = (
    *("n_seq_max", "kv_unified", "swa_full", "flash_attn_type", "type_k", "type_v"),
    *("offload_kqv", "op_offload"),
)


def own_head(file: GGUFFile) -> GGUFFile | None:
    """Gives a view of a model's multi-token head with its tables, if llama.cpp can run one."""
    heads = file.setting("nextn_predict_layers", 0)
    most = heads if file.architecture in architectures.SEVERAL_MTP_HEADS else 1
    blocks = tuple(f"blk.{file.depth + head}." for head in range(heads))
    needed = ["nextn.eh_proj", *architectures.MTP_NEEDS.get(file.architecture, ())]
    is_whole = all(f"{block}{name}.weight" in file.tensors for block in blocks for name in needed)
    if not (file.architecture in architectures.MTP and 0 < heads <= most and is_whole):
        return None
    kept = ("token_embd.", "output.", *blocks)
    return file.altered(
        file.metadata, {n: t for n, t in file.tensors.items() if n.startswith(kept)}
    )


def target_mismatches(head: GGUFFile, target: Outline) -> list[str]:
    if head.architecture == ASSISTANT:
        wanted = "gemma4", head.setting("embedding_length_out")
    elif own_head(head):
        wanted = head.architecture, head.setting("embedding_length")
    else:
        return [f"llama.cpp can't run this {head.architecture} head"]
    if wanted == target[:2]:
        return []
    return ["it is for a {} model of width {}, not a {} of {}".format(*wanted, *target)]


def weights_of(target: Context) -> Model:
    """Gives the model that a context runs, even if someone else loaded it."""
    model = copy(target.model)
    model.owner = target.model
    model.handle = llama_cpp.llama_get_model(target.handle)
    model.store = target.workspace.store if target.workspace else None
    model.shares_weights = True
    return model


class MtpContext(PairContext):
    """The first token has no state before it, and is paired with zeros.

    Where there are several heads, the n-th makes the n-th guess, and each has a cache of its own.
    """

    first_pair = -1

    def __init__(self, head: Model, target: Context, threads: int) -> None:
        if problems := target_mismatches(head.file, outline_of(target.model.file)):
            raise WrongTarget(target.model.name, head.name, problems)
        super().__init__(head, target, threads, [NEXTN])
        self._heads: int = head.setting("nextn_predict_layers")
        self._chain: list[tuple[int, np.ndarray]] = []  # from the last pair of the target's on

    def target_states(self, start: int, end: int) -> np.ndarray:
        return np.pad(self.features(max(start, 0), end), ((int(start < 0), 0), (0, 0)))

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, *, wanted: bool) -> np.ndarray:
        held = len(self.tokens[0])
        for head in range(1, self._heads):
            self._feed_head(head, tokens, states, wanted=False)
            self.rewind(held)
        self._chain = [(tokens[-1], states[-1:])]
        return self._feed_head(0, tokens, states, wanted)

    def feed_guess(self, token: int, state: np.ndarray) -> np.ndarray:
        if len(self._chain) >= self._heads:
            return self._feed_head(self._heads - 1, [token], state, wanted=True)
        self.rewind(len(self.tokens[0]) - len(self._chain))
        self._chain.append((token, state))
        tokens, states = zip(*self._chain, strict=True)
        return self._feed_head(len(tokens) - 1, tokens, np.concatenate(states), wanted=True)

    def _feed_head(
        self, head: int, tokens: Sequence[int], states: np.ndarray, wanted: bool
    ) -> np.ndarray:
        llama_cpp.llama_set_nextn_layer_offset(self._handle, head)
        return super().feed_pairs(tokens, states, wanted=wanted)

    def _configure(self, params: llama_cpp.llama_context_params) -> None:
        for name in _SHARED:
            setattr(params, name, getattr(self.target.params, name))
        params.n_ctx = max(llama_cpp.llama_n_ctx(self.target.handle), BATCH)
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        params.n_outputs_max_per_seq = self.rows

    def _submit(self, rows: list[Row]) -> int:
        return self._vectors.process(rows, self._inputs_of(rows), tokens=True, as_state=True)


class AssistantContext(MtpContext):
    """Gemma 4's assistant attends to the target's cache, and keeps none of its own."""

    rows = 1

    def __init__(self, head: Model, target: Context, threads: int) -> None:
        own, theirs = (_attention_sizes(model.file) for model in (head, target.model))
        if target.model.file.architecture == "gemma4" and own != theirs:
            problem = f"its attention has the sizes {own}, and the target's has {theirs}"
            raise WrongTarget(target.model.name, head.name, [problem])
        super().__init__(head, target, threads)

    def feed_guess(self, token: int, state: np.ndarray) -> np.ndarray:
        """Every guess stands just after the target's last token."""
        self._inputs = state
        return self._decode([(token, len(self.target.tokens[0]), (0,), True)])

    def _inputs_of(self, rows: list[Row]) -> np.ndarray:
        return self._inputs


def _attention_sizes(file: GGUFFile) -> list[int]:
    """Gives the head sizes, and the KV heads of the last local and global layers."""
    sizes = [file.setting(f"attention.key_length{kind}") for kind in ("_swa", "")]
    return sizes + np.resize(np.ravel(file.setting("attention.head_count_kv"))[-2:], 2).tolist()
