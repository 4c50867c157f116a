"""Each part of Falcon-180B's path to a 7B draft, at its true width, student or depth.

The weights are generated, in SCRATCH, and removed afterwards. It needs 35 GiB free.

Usage: python -m benchmarks.falcon width SCRATCH
       python -m benchmarks.falcon student SCRATCH
       python -m benchmarks.falcon depth SCRATCH LLAMA_SERVER
"""

import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import conclude
from benchmarks.generated import write_generated
from benchmarks.planned import against_its_plan
from benchmarks.servers import ask, peer_flags, serving
from benchmarks.watch import GIB, watched
from distill.compute.device import open_device
from distill.data.prompts import built_in_prompts
from distill.export.convert import tensor_types
from distill.families.shape import Shape
from distill.formats.cache import ROW
from distill.generate import plan
from distill.llamacpp import Context, Model
from distill.methods.files import tokenizer_of, write_student
from distill.methods.prune.cut import cut
from distill.models.weights import Weights, open_gguf, open_model
from distill.util.files import read_json, remove, write_json
from distill.util.machine import Placement, cores

TOKENS = 2048  # to prune on


def shapes() -> tuple[Weights, Shape]:
    falcon = open_model("falcon-180b")
    return falcon, plan.student_shape(falcon.family, falcon.shape, "7b")


def width(scratch: Path) -> None:
    """Four blocks become two, and two become one: the plan's own ratio."""
    falcon, student = shapes()
    teacher = write_generated(scratch / "teacher", falcon.family, replace(falcon.shape, layers=4))
    figures, usages = {}, {}
    for layers in (4, 2):
        shape, small = replace(falcon.shape, layers=layers), replace(student, layers=layers // 2)
        write_json(teacher / "config.json", falcon.family.write_config(shape))
        command = [sys.executable, "-m", __spec__.name, "cut", scratch]
        usages[layers] = watched(command, scratch, cap=16 * GIB)
        made = Weights(scratch / "student")
        assert made.shape == small and np.isfinite(made.read("0.down.weight")).all()
        remove(scratch / "student")
        figures[f"{layers} layers"] = usages[layers].figures() | {
            "teacher GB": 2 * shape.parameters / 1e9,
            "planned memory GiB": plan.pruning_memory(shape, small, TOKENS) / GIB,
            "planned disk GiB": plan.pruning_disk(shape, small, TOKENS) / GIB,
        }
    conclude(
        figures | {"seconds a layer": (usages[4].seconds - usages[2].seconds) / 2},
        {
            "under 16 GiB": usages[4].memory < 16 * GIB,
            "the same memory at both depths": abs(usages[4].memory / usages[2].memory - 1) < 0.05,
            "twice the depth takes at most twice the time": usages[4].seconds
            < 2 * usages[2].seconds,
        },
    )


def cut_teacher(scratch: Path) -> None:
    teacher, rng = Weights(scratch / "teacher"), np.random.default_rng(0)
    text = np.zeros(TOKENS, ROW)
    text["token"] = rng.integers(teacher.shape.vocab, size=TOKENS)
    student = replace(shapes()[1], layers=teacher.shape.layers // 2)
    made = cut(teacher, student, np.split(text, 16), open_device(Placement()), scratch, 0)
    tokenizer = tokenizer_of(teacher.path)
    write_student(scratch / "student", teacher.family, student, made.read, tokenizer, teacher.path)


def student(scratch: Path) -> None:
    falcon, shape = shapes()
    folder, out = write_generated(scratch / "student", falcon.family, shape), scratch / "7b.gguf"
    export = ["distill", "export", folder, "--out", out, "--quant", "Q4_K_M"]
    usage = watched([sys.executable, "-m", *export], scratch, cap=8 * GIB)
    context, tokens, finite = Context(Model(out), 64, cores()), [100], True
    for _ in range(16):
        logits = context.feed(tokens[-1:])[0]
        tokens.append(int(logits.argmax()))
        finite &= bool(np.isfinite(logits).all() and logits.std() > 0)
    types, tensors = tensor_types(out), open_gguf(out).tensors
    # llama.cpp keeps a Falcon's head at Q8_0, whatever its width.
    in_blocks = {t.type.name for name, t in tensors.items() if "blk" in name and len(t.dims) > 1}
    conclude(
        {**shape.summary(), **usage.figures(), "file GiB": out.stat().st_size / GIB, **types},
        {
            "under 8 GiB": usage.memory < 8 * GIB,
            "every block is K-quantised": all(kind.endswith("_K") for kind in in_blocks),
            "llama.cpp decodes with it": finite,
        },
    )


def depth(scratch: Path, program: str) -> None:
    """All 80 layers, cut in depth, width, heads and FFN together."""
    falcon, run = shapes()[0], scratch / "run"
    narrow = replace(falcon.shape, hidden=512, heads=8, kv_heads=2, ffn=2048, vocab=49152)
    teacher = write_generated(scratch / "teacher", falcon.family, narrow)
    asked = built_in_prompts()[:4]
    write_json(prompts := scratch / "prompts.json", [{"messages": p.messages} for p in asked])
    options = ["--teacher", teacher, "--size", "10%", "--tokens", "10k", "--prompts", prompts]
    figures, targets = against_its_plan(run, options)
    report, drafted = read_json(run / "report.json"), 0
    pasted = shlex.split(report["drafts"][0]["commands"]["llama-server"])[1:]
    with serving([program, *pasted, *peer_flags(2048)]) as url:
        for prompt in asked:
            drafted += ask(url, prompt.messages, 0, 32, ignore_eos=True).timings.get("draft_n", 0)
    sizes = {name: report["run"][name] for name in ("teacher", "student")}
    conclude(
        {**sizes, **figures, "drafted by llama-server": drafted},
        {"llama-server speculates": drafted > 0, **targets},
    )


if __name__ == "__main__":
    part, where, *rest = sys.argv[1:]
    if part == "cut":
        cut_teacher(Path(where))
    else:
        with tempfile.TemporaryDirectory(dir=where) as made:
            {"width": width, "student": student, "depth": depth}[part](Path(made), *rest)
