"""Each command, as a whole process. Either its model grows tenfold, or its text does."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.calls.cases import OURS, Bench, Case, Contender, Cost, cold, text
from benchmarks.servers import ask, peer_flags, started
from benchmarks.watch import peak_memory, watched
from distill.export.cached import as_gguf
from distill.llamacpp import Model
from distill.models.locating import locate
from distill.util.machine import cores

DISTILL = (sys.executable, "-m", "distill")
CONTEXT = 2048

# llama.cpp's own way is its converter, and for a K-quant its quantiser after that. The converter
# is kept to config.json, since transformers renames Pythia's settings.
_CONVERT = """
import llama_cpp, runpy, sys
script, folder, quant, out = sys.argv[1:]
sys.path.insert(0, script.rpartition("/")[0])
import conversion.base
conversion.base.AutoConfig = None
sys.argv = [script, folder, "--outtype", "q8_0" if quant == "Q8_0" else "f16", "--outfile", out]
runpy.run_path(script, run_name="__main__")
if quant != "Q8_0":
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    sys.exit(llama_cpp.llama_model_quantize(out.encode(), f"{out}.{quant}".encode(), settings))
"""
_STOCK_CHAT = """
import llama_cpp, sys
path, threads, context = sys.argv[1], *map(int, sys.argv[2:])
llm = llama_cpp.Llama(path, n_ctx=context, n_threads=threads, verbose=False)
llm.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=32, temperature=0)
"""


def cases(bench: Bench) -> Iterator[Case]:
    out = bench.scratch / "out"
    result = out / "result.gguf"
    converter = bench.llama_cpp_source / "convert_hf_to_gguf.py"

    def process(words: Callable[[int], Sequence[object]]) -> Contender:
        def call(scale: int) -> Cost:
            command = words(scale)
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            usage = watched(command, out)
            return Cost(usage.seconds, usage.memory)

        return cold(call)

    def case(name: str, words: Callable[[int], str], **peers: Contender) -> Case:
        return Case(name, {OURS: process(lambda n: [*DISTILL, *words(n).split()]), **peers})

    def gguf(scale: int) -> Path:
        return as_gguf(bench.model(scale))

    def folder(scale: int) -> Path:
        return locate(bench.model(scale))

    def prompts(count: int) -> Path:
        rows = (json.dumps({"prompt": f"{n}. {text(30, 7 * n)}"}) for n in range(count))
        (path := bench.scratch / "prompts.jsonl").write_text("\n".join(rows))
        return path

    def cut(scale: int) -> str:
        return f"--layers {Model(gguf(scale)).file.depth * 5 // 6} --no-compare"

    def export(quant: str) -> Case:
        return case(
            f"export to {quant}, by model",
            lambda n: f"export {folder(n)} --quant {quant} --out {result}",
            converter=process(
                lambda n: [sys.executable, "-c", _CONVERT, converter, folder(n), quant, result]
            ),
        )

    yield case("--help", lambda _: "--help")
    yield case("--version", lambda _: "--version")
    yield from map(export, ("Q8_0", "Q4_K_M"))
    yield case(
        "export --match, by model",
        lambda n: f"export {gguf(n)} --match {as_gguf(bench.chat)} --out {result}",
    )
    yield case("check, by model", lambda n: f"check --target {gguf(n)} --draft {gguf(1)}")
    yield case(
        "chat, by model",
        lambda n: (
            f"chat --target {gguf(n)} --context {CONTEXT} --max-tokens 32 --temperature 0 Hello"
        ),
        stock=process(lambda n: [sys.executable, "-c", _STOCK_CHAT, gguf(n), cores(), CONTEXT]),
    )
    yield Case(
        "serve until its first answer, by model",
        {
            OURS: cold(
                partial(
                    _start, lambda n: [*DISTILL, "serve", "--context", CONTEXT, "--target", gguf(n)]
                )
            ),
            "llama-server": cold(
                partial(_start, lambda n: [bench.llama_server, *peer_flags(CONTEXT), "-m", gguf(n)])
            ),
        },
    )
    yield case("plan, by model", lambda n: f"plan --teacher {gguf(n)} --method eagle3")
    yield case(
        "plan, by rows of --data",
        lambda n: f"plan --teacher {gguf(1)} --method eagle3 --data {prompts(10_000 * n)}",
    )
    yield case(
        "eval, by model",
        lambda n: f"eval --target {gguf(n)} --draft lookup --limit 2 --max-tokens 32",
    )
    yield case(
        "eval, by prompts",
        lambda n: f"eval --target {gguf(1)} --draft lookup --prompts {prompts(2 * n)}",
    )
    yield case(
        "prune a GGUF, by model",
        lambda n: f"prune --teacher {gguf(n)} {cut(n)} --tokens 2k --out {result}",
    )
    yield case(
        "prune a folder, by --tokens",
        lambda n: f"prune --teacher {folder(1)} {cut(1)} --tokens {2 * n}k --out {out / 'cut'}",
    )
    yield case(
        "run, by --tokens",
        lambda n: (
            f"run --teacher {gguf(1)} --method eagle3 --tokens {4 * n}k --yes "
            f"--prompts {prompts(2)} --out {out / 'run'}"
        ),
    )


def _start(words: Callable[[int], Sequence[object]], scale: int) -> Cost:
    command = words(scale)
    began = time.perf_counter()
    with started(command) as server:
        ask(server.url, [{"role": "user", "content": "Hello"}], 0, 32, ignore_eos=True)
        return Cost(time.perf_counter() - began, peak_memory(server.pid))
