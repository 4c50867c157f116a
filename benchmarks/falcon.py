"""Runs two parts of Falcon-180B's path to a 7B draft at their true size, on generated weights.

They show memory and time, never quality. SCRATCH needs 35 GiB free, and is emptied afterwards.

Usage: python -m benchmarks.falcon prune|export SCRATCH
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import log2
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.common import SIBLING, conclude
from benchmarks.watch import GIB, watched
from distill.compute.device import open_device
from distill.export.convert import tensor_types
from distill.export.student import write_student
from distill.export.tokenizer import tokenizer_of
from distill.families.falcon import FALCON
from distill.families.shape import Shape
from distill.formats.gguf_file import Dims
from distill.formats.gguf_writer import LazyTensor
from distill.formats.safetensors_file import write_safetensors
from distill.formats.samples import ROW, Role
from distill.llamacpp import Model, open_plain, place
from distill.models.locating import locate
from distill.models.weights import Weights, open_gguf, open_model
from distill.pruning.cut import Request, cut
from distill.pruning.needs import pruning_work
from distill.pruning.shapes import student_shape
from distill.util.files import read_json, remove, scratch_folder, write_json
from distill.util.machine import cores, require_disk

TOKENS = 2048  # The cut is calibrated on this many.

_ONE = 0x3F80
_SIGN_AND_FRACTION = 0x807F


def write_generated(folder: Path, shape: Shape) -> Path:
    """Writes random weights as a bfloat16 shard for each block, with SmolLM2's tokenizer."""
    require_disk(2 * shape.parameters, folder)
    folder.mkdir()
    dims = shape.tensors()
    rng = np.random.default_rng(0)
    by_block = groupby(FALCON.hf_tensors(shape), lambda stored: stored.parts[0].partition(".")[0])
    for number, (_, group) in enumerate(by_block):
        tensors = {
            s.name: LazyTensor(s.dims(dims), Type.BF16, partial(_bits, s.name, s.dims(dims), rng))
            for s in group
        }
        write_safetensors(folder / f"model-{number:05}.safetensors", tensors)
    write_json(folder / "config.json", FALCON.write_config(shape))
    for file in locate(SIBLING, weights=False).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


def _bits(name: str, dims: Dims, rng: np.random.Generator) -> np.ndarray:
    if len(dims) == 1:
        return np.full(dims, _ONE * name.endswith("weight"), np.uint16)
    bits = rng.integers(0, 1 << 16, dims, np.uint16)
    bits &= _SIGN_AND_FRACTION
    bits |= _ONE - (round(log2(dims[1]) / 2) + 1 << 7)  # about one over the root of the width
    return bits


def prune(scratch: Path, whole: Shape, student: Shape) -> None:
    """Four blocks become two, and two become one, which is the plan's own ratio."""
    teacher = write_generated(scratch / "teacher", replace(whole, layers=4))
    figures = {}
    usages = {}
    for layers in (4, 2):
        shape = replace(whole, layers=layers)
        small = replace(student, layers=layers // 2)
        write_json(teacher / "config.json", FALCON.write_config(shape))
        write_json(scratch / "student.json", FALCON.write_config(small))
        command = [sys.executable, "-m", "benchmarks.falcon", "cut", scratch]
        usages[layers] = watched(command, scratch, cap=16 * GIB)
        made = Weights(scratch / "student")
        assert made.shape == small and np.isfinite(made.read("0.down.weight")).all()
        remove(scratch / "student")
        planned = pruning_work(shape, small, TOKENS)
        figures[f"{layers} layers"] = usages[layers].figures() | {
            "teacher GB": 2 * shape.parameters / 1e9,
            "planned memory GiB": planned.memory / GIB,
            "planned disk GiB": planned.disk / GIB,
        }
    conclude(
        figures | {"seconds a layer": (usages[4].seconds - usages[2].seconds) / 2},
        {
            "under 16 GiB": usages[4].memory < 16 * GIB,
            "the same memory at both depths": abs(usages[4].memory / usages[2].memory - 1) < 0.05,
            "time grows no faster than depth": usages[4].seconds < 2 * usages[2].seconds,
        },
    )


def cut_teacher(scratch: Path) -> None:
    teacher = Weights(scratch / "teacher")
    text = np.zeros(TOKENS, ROW)
    text["token"] = np.random.default_rng(0).integers(teacher.shape.vocab, size=TOKENS)
    student = FALCON.read_config(read_json(scratch / "student.json"))
    text["role"] = Role.ANSWER
    *samples, held_out = np.split(text, 16)
    device = open_device(place())
    made = cut(Request(teacher, student, samples, [held_out], device, scratch, draft=True))
    tokenizer = tokenizer_of(teacher.path)
    write_student(scratch / "student", FALCON, student, made.read, tokenizer, teacher.path)


def export(scratch: Path, student: Shape) -> None:
    folder = write_generated(scratch / "student", student)
    out = scratch / "student.gguf"
    command = [sys.executable, "-m", "distill", "export", folder, "--out", out, "--quant", "Q4_K_M"]
    usage = watched(command, scratch, cap=8 * GIB)
    logits = open_plain(Model(out), 64, cores()).feed(list(range(100, 116)), 16)
    # llama.cpp keeps a Falcon's head at Q8_0, whatever its width.
    matrices = (t for name, t in open_gguf(out).tensors.items() if "blk" in name and t.dims[1:])
    conclude(
        {**usage.figures(), "file GiB": out.stat().st_size / GIB, **tensor_types(out)},
        {
            "under 8 GiB": usage.memory < 8 * GIB,
            "every block is K-quantised": all(t.type.name.endswith("_K") for t in matrices),
            "llama.cpp decodes with it": bool(np.isfinite(logits).all() and logits.std() > 0),
        },
    )


def main(part: str, where: Path) -> None:
    if part == "cut":
        return cut_teacher(where)
    whole = open_model("falcon-180b").shape
    student = student_shape(FALCON, whole, "7b")
    with scratch_folder(where) as scratch:
        {"prune": partial(prune, whole=whole), "export": export}[part](scratch, student=student)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
