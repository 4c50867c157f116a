"""The Python classes, beside llama-cpp-python's own. Each lives in a process of its own."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from typing import Any

from benchmarks.calls.cases import OURS, Bench, Caller, Case, Cost, text
from benchmarks.calls.routes import schema, turns
from benchmarks.watch import peak_memory
from distill.export.cached import as_gguf
from distill.models.locating import locate
from distill.util.machine import cores

CONTEXT = 4096

Work = Callable[[Any, int], object]  # on what was opened, at a scale


def _endless(llm: Any, tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "logit_bias": {llm.token_eos(): -100}, "seed": 0}


def _restored(llm: Any, scale: int) -> None:
    llm.eval(llm.tokenize(text(20 * scale).encode()))
    llm.load_state(llm.save_state())


WORKS: dict[str, Work] = {
    "Llama.tokenize and back, by text": lambda llm, n: llm.detokenize(
        llm.tokenize(text(5000 * n).encode())
    ),
    "Llama, by prompt": lambda llm, n: llm(text(100 * n), max_tokens=1),
    "Llama, by answer": lambda llm, n: llm(text(12), **_endless(llm, 25 * n)),
    "Llama's chat stream, by answer": lambda llm, n: list(
        llm.create_chat_completion(turns(0), stream=True, **_endless(llm, 25 * n))
    ),
    "Llama with logprobs, by answer": lambda llm, n: llm(
        text(12), logprobs=5, **_endless(llm, 5 * n)
    ),
    "Llama, by a schema's properties": lambda llm, n: llm.create_chat_completion(
        turns(0),
        response_format={"type": "json_object", "schema": schema(20 * n)},
        max_tokens=25,
        seed=0,
    ),
    "Llama's saved state, by context": _restored,
}


@cache
def _llama(module: str, path: str, **options: Any) -> Any:
    threads = {"n_threads": cores(), "n_threads_batch": cores()}
    return import_module(module).Llama(path, n_ctx=CONTEXT, verbose=False, **threads, **options)


def _time_llama(name: str, module: str, path: str, options: dict[str, Any], scale: int) -> Cost:
    llm = _llama(module, path, **options)
    llm.reset()
    return _timed(partial(WORKS[name], llm, scale))


@cache
def _stock_with(draft: str | None, target: str) -> Any:
    from distill import GGUFDraft

    options = {"draft_model": GGUFDraft(draft), "logits_all": True} if draft else {}
    return _llama("llama_cpp", target, **options)


def _time_drafting(draft: str | None, target: str, scale: int) -> Cost:
    llm = _stock_with(draft, target)
    llm.reset()
    return _timed(lambda: llm(text(12), temperature=0, **_endless(llm, 10 * scale)))


@cache
def _cotrainer(folder: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    from distill import CoTrainer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").train()
    return model, CoTrainer(model, folder)


def _time_cotraining(folder: str, scale: int) -> Cost:
    import torch

    model, cotrainer = _cotrainer(folder)
    tokens = torch.arange(100, 164).repeat(scale, 1)

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        cotrainer.step()

    return _timed(step)


def _timed(work: Callable[[], object]) -> Cost:
    began = time.perf_counter()
    work()
    return Cost(time.perf_counter() - began, peak_memory(os.getpid()))


@contextmanager
def _apart(timing: Callable[[int], Cost]) -> Iterator[Caller]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(timing, 1).result()
        yield lambda scale: pool.submit(timing, scale).result()


def cases(bench: Bench) -> Iterator[Case]:
    def llama(name: str, module: str, **options: Any) -> Any:
        return _apart(partial(_time_llama, name, module, str(as_gguf(bench.chat)), options))

    def drafting(draft: str | None) -> Any:
        paths = (draft and str(as_gguf(draft)), str(as_gguf(bench.large)))
        return _apart(partial(_time_drafting, *paths))

    for name in WORKS:
        stock = partial(llama, name, "llama_cpp", logits_all="logprobs" in name)
        peers = {f"flash_attn={on}": partial(stock, flash_attn=on) for on in (True, False)}
        yield Case(name, {OURS: partial(llama, name, "distill"), **peers})
    drafts = {OURS: bench.small, "no draft": None}
    yield Case("GGUFDraft, by answer", {who: partial(drafting, own) for who, own in drafts.items()})
    yield Case(
        "CoTrainer, by batch",
        {OURS: lambda: _apart(partial(_time_cotraining, str(locate(bench.small))))},
    )
