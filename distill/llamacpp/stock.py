"""Exposes llama-cpp-python's classes, and the parts of `Llama` that a subclass must reach into."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from threading import RLock
from typing import Any, Self

import llama_cpp
from llama_cpp import Llama as StockLlama
from llama_cpp import LlamaGrammar, LlamaState
from llama_cpp.llama_chat_format import (
    Jinja2ChatFormatter,
    chat_formatter_to_chat_completion_handler,
    get_chat_completion_handler,
    guess_chat_format_from_gguf_metadata,
)
from llama_cpp.llama_speculative import LlamaDraftModel
from llama_cpp.llama_tokenizer import LlamaTokenizer

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import kernel, residence
from distill.llamacpp.bindings import amx
from distill.llamacpp.bindings.library import close_at_exit, prepare
from distill.llamacpp.contexts import Context, Layout, Slot, slots_of
from distill.llamacpp.contexts.states import graph_reader
from distill.llamacpp.devices.gpus import has_gpu
from distill.llamacpp.devices.offload import Offload, experts_in_ram, moe_cache_for
from distill.llamacpp.model import Model, cannot_load, stoppable
from distill.llamacpp.vocabulary import tokenising
from distill.llamacpp.vocabulary.pieces import Pieces
from distill.util.errors import BadValue
from distill.util.interrupts import held_back

__all__ = ["NO_SEEDS", "LlamaDraftModel", "LlamaGrammar", "SharedLlama", "StockLlama", "exclusive"]

NO_SEEDS = (None, -1, llama_cpp.LLAMA_DEFAULT_SEED)

_TEMPLATE = "tokenizer.chat_template"


_from_json_schema = LlamaGrammar.from_json_schema


def _with_its_schema(json_schema: str, verbose: bool = True) -> LlamaGrammar:
    grammar = _from_json_schema(json_schema, verbose)
    grammar.json_schema = json_schema  # type: ignore[attr-defined]
    return grammar


# Its GBNF leaves out bounds and more, so our class follows the schema. The stock class ignores it.
LlamaGrammar.from_json_schema = staticmethod(_with_its_schema)  # type: ignore[method-assign]


def exclusive(method: Callable[..., Any]) -> Any:
    """Makes a method wait for any other thread that is using the Llama."""

    @wraps(method)
    def in_turn(self: "SharedLlama", *args: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *args, **options)

    return in_turn


class SharedLlama(StockLlama):
    """This Llama lends its KV cache to a `Slot`, and takes it back when it needs it."""

    _lent: Slot | None = None
    _workspace: kernel.Workspace | None = None
    _graph: Any = None  # It reads the layers that llama.cpp hides.
    _layout = Layout()
    _n_cpu_moe = _moe_cache = 0
    _vocabulary: Model | None = None  # It says what the model is, before that is loaded.
    _turn = 0  # changes whenever the cache changes hands
    _sandboxed: Callable[[str], Any]  # compiles a chat template
    _lock: RLock

    embed = exclusive(StockLlama.embed)

    def __new__(cls, *args: Any, **options: Any) -> Self:
        made = super().__new__(cls)
        made._lock = RLock()  # `close` needs it even if the constructor fails.
        return made

    def __init__(self, model_path: str, **options: Any) -> None:
        self._templates: dict[str, str] = {}
        self._is_flash = bool(options.get("flash_attn"))
        prepare()
        with ExitStack() as self._loading:
            try:
                super().__init__(model_path, **options)
            except ValueError as error:
                if str(error).startswith("Failed to load model"):
                    raise BadValue(f"{error}. {cannot_load('it')}") from None
                if self._moe_cache and str(error).startswith("Failed to create llama_context"):
                    cause = "moe_cache may be too small for one token's experts, or too large"
                    raise BadValue(f"{error}. {cause} for the GPU. Try another size.") from None
                raise
        close_at_exit(self)
        self.metadata.update(self._templates)
        self._load_templates(options.get("chat_format") or options.get("chat_handler"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "context_params":  # the constructor has no arguments for these
            self._use_kernel(value)
            self._loading.enter_context(stoppable(self.model_params))
            if model := self._vocabulary:
                self.model_params.load_mtp = model.mtp
        elif name == "_model" and (model := self._vocabulary):  # The context is made next.
            self._layout.configure(self.context_params, model)
            self._graph = graph_reader(self.context_params, model.file, self._layout)
        elif name == "_ctx" and self._workspace:
            value.decode = partial(_decode_on_kernel, weakref.proxy(value))
        elif name == "tokenizer_" and type(value) is LlamaTokenizer:
            value = _Tokenizer(self)
        elif name == "metadata" and not hasattr(self, name):
            # The stock sandbox has no limits, and works out `'a' * 10**10` as it loads a template.
            keys = [key for key in value if key.startswith(_TEMPLATE)]
            self._templates = {key: value.pop(key) for key in keys}
        super().__setattr__(name, value)

    def _load_templates(self, chosen: object) -> None:
        """Does what the stock constructor would have done with them, but in our sandbox."""
        eos, bos = (
            self._model.token_get_text(token) if token != -1 else ""
            for token in (self.token_eos(), self.token_bos())
        )
        for key, template in self._templates.items():
            formatter = Jinja2ChatFormatter("", eos, bos, stop_token_ids=[self.token_eos()])
            formatter._environment = self._sandboxed(template)
            name = key.removeprefix(_TEMPLATE) or ".default"
            self._chat_handlers[f"chat_template{name}"] = formatter.to_chat_handler()
        if _TEMPLATE in self._templates and not chosen:
            guessed = guess_chat_format_from_gguf_metadata(self.metadata)
            self.chat_format = guessed or "chat_template.default"

    def _use_kernel(self, params: llama_cpp.llama_context_params) -> None:
        """By now the model's parameters are all set, and it is not loaded yet."""
        loading = self.model_params
        offloaded = loading.n_gpu_layers and has_gpu()
        if offloaded and self._n_cpu_moe:
            loading.tensor_buft_overrides = experts_in_ram(self._n_cpu_moe)
        file = self._vocabulary.file if self._vocabulary else GGUFFile(Path(self.model_path))
        offload = Offload(offloaded, moe_cache=self._moe_cache)
        params.moe_cache_size = moe_cache_for(file, offload, self.model_path)
        mapped = residence.maps_file(loading)
        self._file_watch = residence.Watch(file.parts if mapped else ())
        on_cpu = not (loading.vocab_only or offloaded)
        if on_cpu and (store := kernel.store_for(file, mapped=mapped, is_flash=self._is_flash)):
            kernel.leave_weights_alone(loading)
            residence.read_unpacked(loading, file)
            self._workspace = kernel.Workspace(store, max(self.n_threads, self.n_threads_batch))
            self._workspace.attach(params)
        else:
            amx.avoid_if_unsafe(loading)

    def _lend(self, model: Model) -> Slot:
        """`model` is this one's vocabulary."""
        model.offload = Offload(self.model_params.n_gpu_layers if has_gpu() else 0)
        borrowed = self.ctx, self.context_params, self._graph
        context = Context(model, self.n_ctx(), self.n_threads, self._layout, borrowed=borrowed)
        context.workspace = self._workspace
        (self._lent,) = slots_of(context)
        model.watch = self._file_watch
        return self._lent

    @property
    def _has_own_tokenizer(self) -> bool:
        return type(self.tokenizer_) is _Tokenizer

    @property
    def _has_plain_handler(self) -> bool:
        """Says whether a chat takes one completion. Some handlers make several for a tool call."""
        name = self.chat_format or ""
        handler = self.chat_handler or self._chat_handlers.get(name)
        handler = handler or get_chat_completion_handler(name)
        maker = chat_formatter_to_chat_completion_handler.__name__
        return getattr(handler, "__qualname__", "").startswith(maker)

    def _require_open(self) -> None:
        if self._ctx.ctx is None:
            raise BadValue("this Llama is closed. Make a new one.")

    @property
    def ctx(self) -> llama_cpp.llama_context_p:
        self._give_all_logits()
        return super().ctx

    def _give_all_logits(self) -> None:
        """Anyone else who runs a pass expects them."""
        if self._lent and self._ctx.ctx:
            self._lent.context.ranking.keep(0)

    def _take_turn(self) -> None:
        self._require_open()
        if self._lent:
            self._lent.hand_back()
        self._turn += 1

    @exclusive
    def eval(self, tokens: Sequence[int]) -> None:
        self._take_turn()
        self._file_watch.require_unchanged()
        self._give_all_logits()
        if self._lent:
            self._lent.adopt(self._input_ids.tolist())
            self._lent.context.taps.expect(all_logits=False)
        if not self._workspace:
            amx.restore_tiles(max(self.n_threads, self.n_threads_batch))
        super().eval(tokens)

    @exclusive
    def sample(self, *args: Any, **options: Any) -> int:
        if self._requires_eval and self.n_tokens:  # the last logits may be a rejected token's
            self.n_tokens -= 1
            self.eval([int(self.input_ids[self.n_tokens])])
        return super().sample(*args, **options)

    @exclusive
    def reset(self) -> None:
        self._take_turn()
        if getattr(self, "chat_handler", None):  # One for pictures now runs passes of its own.
            self._give_all_logits()
        super().reset()

    @exclusive
    def save_state(self) -> LlamaState:
        if self._lent:
            self._take_turn()
            self._lent.adopt(self._input_ids.tolist())
        return super().save_state()

    @exclusive
    def load_state(self, state: LlamaState) -> None:
        self._take_turn()
        self._give_all_logits()
        super().load_state(state)

    @exclusive
    def close(self) -> None:
        self._turn += 1
        if self._lent:
            self._lent.context.free_dependants()
        if hasattr(self, "_stack"):
            super().close()
        self._workspace = None  # Its store holds a copy of the weights.
        if self._lent:
            self._lent.context.workspace = None


def _decode_on_kernel(context: Any, batch: Any) -> None:
    """The kernel calls back into Python, where a Ctrl-C would be lost."""
    with held_back(), kernel.sharing_cores(context.ctx):
        context.__class__.decode(context, batch)


class _Tokenizer(LlamaTokenizer):
    def __init__(self, llama: StockLlama) -> None:
        super().__init__(llama)
        self._pre_tokenizer = llama._model.metadata().get("tokenizer.ggml.pre", "default")
        self._pieces = [Pieces(llama._model.vocab, special=special) for special in (False, True)]

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        tokenise = partial(super().tokenize, text, add_bos, special)
        return tokenising.guarded(tokenise, text.decode(errors="replace"), self._pre_tokenizer)

    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        """The stock one takes quadratic time, and garbles a token of over 32 bytes."""
        text = self._pieces[bool(special)].joined(tokens)
        is_start = len(tokens) and tokens[0] == self._model.token_bos()
        return text.removeprefix(b" ") if is_start else text
