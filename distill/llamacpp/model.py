"""Loads a GGUF in llama.cpp, with its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import llama_cpp

from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import kernel, residence
from distill.llamacpp.bindings import amx
from distill.llamacpp.bindings.library import last_error, own, prepare, windowed_layers
from distill.llamacpp.devices.gpus import device_list, roomiest
from distill.llamacpp.devices.offload import Offload, experts_in_ram
from distill.llamacpp.vocabulary import tokenising
from distill.llamacpp.vocabulary.matching import Vocabulary
from distill.llamacpp.vocabulary.pieces import Pieces
from distill.util.errors import DistillError
from distill.util.interrupts import held_back

END_TOKENS = "tokenizer.draftsmith.end_token_ids"
HEAD_TOKENS = "draftsmith.head_tokens"
ASSISTANT = "gemma4-assistant"


def is_mtp_head(file: GGUFFile) -> bool:
    """Says whether it holds a multi-token head without that head's model."""
    has_head = file.setting("nextn_predict_layers")
    return bool(has_head) and (not file.depth or not any("blk.0." in name for name in file.tensors))


def cannot_load(name: object) -> str:
    cause = last_error()
    if "wrong number of tensors" in cause:
        cause += ". Ollama's own files can hold a vision tower too, which llama.cpp does not read"
    return f"llama.cpp can't load {name}: {cause}. Use another file."


@contextmanager
def stoppable(params: llama_cpp.llama_model_params) -> Iterator[None]:
    """Lets Ctrl-C end the loading of a model with these parameters."""
    with held_back() as interrupted:
        params.progress_callback = llama_cpp.llama_progress_callback(lambda *_: not interrupted())
        yield


class Model:
    """Without `own_kernel` it runs as it would in llama-server. `mtp` loads its own head too."""

    shares_weights = False  # with the model that it was made from
    owner: "Model | None" = None  # That model, if it must be kept alive.
    mtp = False
    offload = Offload()

    def __init__(
        self,
        path: Path,
        *,
        offload: Offload = offload,
        vocab_only: bool = False,
        name: str | None = None,
        own_kernel: bool = True,
        mtp: bool = False,
    ) -> None:
        self.mtp = mtp
        self.name = name or str(path)
        self.file = GGUFFile(path)
        self.offload = offload
        self._load(vocab_only, own_kernel)

    def _load(self, vocab_only: bool, own_kernel: bool = True) -> None:
        self.vocab_only = vocab_only
        if DRAFT_IDS in self.file.tensors and not self.is_head:
            raise DistillError(f"{self.name} is only a head. Give it as its target's draft.")
        tokens = self.file.get("tokenizer.ggml.tokens")
        if not tokens:
            raise DistillError(f"{self.name} has no vocabulary. Give a language model.")
        named = [token for token in tokens if token]  # llama.cpp names empty ones itself
        if len(set(named)) < len(named):
            raise DistillError(
                f"{self.name} has duplicate tokens. Convert it again from its source."
            )
        sentencepiece = self.file.get("tokenizer.ggml.model") == "llama"
        self._lacks_bytes = sentencepiece and not {f"<0x{b:02X}>" for b in range(256)} <= {*tokens}
        prepare()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = self.gpu_layers
        if not self.gpu_layers:  # Weights that lie in a GPU's host buffers are not repacked.
            params.devices = device_list()
        elif self.offload.one_gpu:
            params.devices = device_list(roomiest())
        if self.gpu_layers and self.offload.cpu_moe:
            params.tensor_buft_overrides = experts_in_ram(self.offload.cpu_moe)
        params.vocab_only = vocab_only
        params.load_mtp = self.mtp
        on_kernel = own_kernel and not (vocab_only or self.gpu_layers)
        cache_type = self.offload.ggml_cache_type.name
        self.store = kernel.store_for(self.file, cache_type=cache_type) if on_kernel else None
        if self.store:
            kernel.leave_weights_alone(params)
            residence.read_unpacked(params, self.file)
        else:
            amx.avoid_if_unsafe(params)
            residence.read_whole(params, self.file)
        with stoppable(params):
            if not (handle := self._open(params)):
                raise DistillError(cannot_load(self.name))
            own(self, llama_cpp.llama_model_free, handle)
        self.handle = handle
        self.watch = residence.Watch(self.file.parts if residence.maps_file(params) else ())
        self.windowed = windowed_layers()
        vocab = llama_cpp.llama_model_get_vocab(handle)
        assert vocab
        self._vocab = vocab
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos: int = llama_cpp.llama_vocab_bos(vocab)
        self.eos: int = llama_cpp.llama_vocab_eos(vocab)
        self.trained_context: int = self.setting("context_length", 2048)
        banned = self.file.get("tokenizer.ggml.suppress_tokens", ())
        self.suppressed = [token for token in banned if 0 <= token < self.vocab_size]

    def _open(self, params: llama_cpp.llama_model_params) -> Any:
        return llama_cpp.llama_model_load_from_file(os.fsencode(self.file.parts[0]), params)

    def setting(self, key: str, default: Any = None) -> Any:
        return self.file.setting(key, default)

    @property
    def gpu_layers(self) -> int:
        return self.offload.layers

    @property
    def is_head(self) -> bool:
        """Says whether it runs only beside a target."""
        return self.file.architecture in ("eagle3", "dflash") or is_mtp_head(self.file)

    @property
    def is_recurrent(self) -> bool:
        """Says whether any of its layers has a state in place of a KV cache."""
        kinds = llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid
        return any(is_kind(self.handle) for is_kind in kinds)

    @property
    def learned_positions(self) -> bool:
        return "position_embd.weight" in self.file.tensors

    @property
    def step_bytes(self) -> int:
        return self.file.step_bytes

    @property
    def has_tokenizer(self) -> bool:
        return self.file.get("tokenizer.ggml.model") not in ("none", "no_vocab")

    @property
    def pre_tokenizer(self) -> str:
        return self.file.get("tokenizer.ggml.pre", "default")

    @property
    def infill_tokens(self) -> list[int] | None:
        """Gives those that come before an infill's prefix, its suffix and its middle."""
        parts = ("pre", "suf", "mid")
        tokens = [getattr(llama_cpp, f"llama_vocab_fim_{part}")(self._vocab) for part in parts]
        return tokens if min(tokens) >= 0 else None

    @property
    def repository_tokens(self) -> tuple[int, int]:
        """Gives those that come before the name of a repository, and of a file in it, or -1."""
        return llama_cpp.llama_vocab_fim_rep(self._vocab), llama_cpp.llama_vocab_fim_sep(
            self._vocab
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not self.has_tokenizer:  # llama.cpp would abort
            return Vocabulary("none", self.file.get("tokenizer.ggml.tokens"), None, None)
        texts = (llama_cpp.llama_vocab_get_text(self._vocab, i) for i in range(self.vocab_size))
        return Vocabulary(
            kind=self.file.get("tokenizer.ggml.model"),
            tokens=[text.decode(errors="surrogateescape") for text in texts],
            added_bos=self.bos if llama_cpp.llama_vocab_get_add_bos(self._vocab) else None,
            added_eos=self.eos if llama_cpp.llama_vocab_get_add_eos(self._vocab) else None,
        )

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        return self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_CONTROL)

    @cached_property
    def added_tokens(self) -> frozenset[int]:
        """Gives those that are kept whole like control tokens, but show in the text."""
        return self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def _tokens_with(self, attribute: int) -> frozenset[int]:
        of = llama_cpp.llama_vocab_get_attr
        return frozenset(i for i in range(self.vocab_size) if of(self._vocab, i) & attribute)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        is_end = llama_cpp.llama_vocab_is_eog
        known = (i for i in range(self.vocab_size) if is_end(self._vocab, i))
        return frozenset([*known, *self.file.get(END_TOKENS, ())])

    def require_causal(self) -> None:
        """Refuses a model that does not write one token after another, on its own."""
        if self.is_head:
            raise DistillError(f"{self.name} is only a head. Give it as the draft of its target.")
        kinds = llama_cpp.llama_model_is_diffusion, llama_cpp.llama_model_has_encoder
        if any(is_kind(self.handle) for is_kind in kinds):
            raise DistillError(
                f"{self.name} ({self.file.architecture}) is a diffusion or encoder model, and "
                "speculation needs one that writes token by token. Give a causal language model."
            )

    def tokenize(self, text: str, *, added: bool = False, special: bool = True) -> list[int]:
        """With `special`, special tokens are recognised. With `added`, any BOS or EOS is added."""
        if not self.has_tokenizer:
            raise DistillError(f"{self.name} has no tokenizer. Convert it again from its source.")
        if self.pre_tokenizer == "whitespace" and self.vocabulary.kind == "gpt2":  # It would abort.
            raise DistillError(f"{self.name} has the wrong pre-tokenizer. Convert it again.")
        if self._lacks_bytes:  # llama.cpp would abort at the first unknown character
            raise DistillError(
                f"{self.name} has a SentencePiece vocabulary without byte tokens, which "
                "llama.cpp can't tokenise. Use another model."
            )
        data = text.encode(errors="replace")

        def tokenise() -> list[int]:
            buffer = (llama_cpp.llama_token * (3 * len(data) + 8))()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), buffer, len(buffer), added, special
            )
            return buffer[:count]

        return tokenising.guarded(tokenise, text, self.pre_tokenizer)

    def piece(self, token: int, special: bool = True) -> bytes:
        return self._pieces[special][token]

    @cached_property
    def _pieces(self) -> tuple[Pieces, Pieces]:
        return Pieces(self._vocab, special=False), Pieces(self._vocab, special=True)

    def text(self, tokens: list[int]) -> str:
        return self._pieces[True].joined(tokens).decode(errors="replace")


@lru_cache(1)  # A model is fitted at one size after another.
def windowed_layers_of(file: GGUFFile) -> frozenset[int]:
    """Has llama.cpp say which layers slide, without loading any weights."""
    if not file.setting("attention.sliding_window"):
        return frozenset()
    prepare()
    params = llama_cpp.llama_model_default_params()
    params.no_alloc, params.n_gpu_layers = True, 0
    params.load_mode, params.use_extra_bufts = llama_cpp.LLAMA_LOAD_MODE_NONE, False
    with stoppable(params):
        if handle := llama_cpp.llama_model_load_from_file(os.fsencode(file.parts[0]), params):
            llama_cpp.llama_model_free(handle)
    return windowed_layers()


def load_draft(path: Path, gpu_layers: int, **options: Any) -> Model:
    """A draft stays on one GPU, since its short pass would mostly be spent going between them."""
    return Model(path, offload=Offload(gpu_layers, one_gpu=True), **options)
