"""Finds each part's share in a deep cut's agreement, by making the same draft without it.

All starts train on one text, for as many tokens. Any other run that is put in FOLDER, such as
an earlier release's continuation of FOLDER/text, is scored beside them.

Usage: python -m benchmarks.deep_cuts PROMPTS FOLDER TEACHER SIZE TOKENS
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import distill
from benchmarks import unseen
from benchmarks.common import conclude, share
from distill.compute.fitting import ridge
from distill.data.prompts import read_prompts
from distill.export.cached import as_gguf
from distill.export.student import write_student
from distill.formats.rundir import DRAFT, RunDir, run_text, stored_run
from distill.llamacpp import Model
from distill.models.weights import open_model
from distill.pruning.calibration import for_a_draft
from distill.pruning.cut import Request, narrowed, survey
from distill.pruning.needs import calibration_tokens
from distill.pruning.shapes import student_shape
from distill.pruning.texts import own_passages
from distill.pruning.trace import Solve
from distill.util.files import remove, scratch_folder
from distill.util.progress import progress

ANSWERED = 26  # prompts

# Each start has the copying circuit or not, and a way to fit its matrices.
STARTS: dict[str, tuple[bool, Solve]] = {
    "no-circuit": (False, ridge),
    "no-fits": (True, lambda batches, held_out, inherited: inherited),
    "random": (True, lambda batches, held_out, inherited: 0.02 * torch.randn_like(inherited)),
}


def start_others(folder: Path, name: str, size: str) -> None:
    """Copies the run that has its text, and puts each start in a copy."""
    teacher = open_model(name)
    target = Model(as_gguf(name), vocab_only=True)
    shape = student_shape(teacher.family, teacher.shape, size)
    text = folder / "text"
    cache = run_text(text)
    tokens = calibration_tokens(cache.written, shape)
    samples = for_a_draft(cache.split()[0], own_passages(target).choosing, tokens)
    torch.manual_seed(0)
    with scratch_folder(folder) as scratch, progress("starts") as advance:
        request = Request(teacher, shape, *samples, torch.device("cpu"), scratch)
        trace, importance = survey(request, advance)
        for start, (copies, solve) in STARTS.items():
            trace.solve = solve
            made = narrowed(replace(request, draft=copies), trace, importance, advance)
            remove(out := folder / start)
            shutil.copytree(text, out)
            write_student(
                out / "untrained", teacher.family, made.shape, made.read, target, teacher.path
            )
            state = stored_run(out)
            assert state
            RunDir(out, state, 0).finish("prune", made.result)


def main(prompts: str | Path, folder: str | Path, teacher: str, size: str, tokens: str) -> None:
    folder = Path(folder)
    run = partial(distill.run, teacher, size=size, tokens=tokens, quant="Q8_0")
    run(out=folder / "text", until="generate")
    if not (folder / "ours").exists():
        start_others(folder, teacher, size)
        shutil.copytree(folder / "text", folder / "ours")
    for start in ("ours", *STARTS):
        run(out=folder / start, until="export")
    passages = unseen.answers(read_prompts(prompts)[:ANSWERED], Model(as_gguf(teacher)))
    longest = max(len(passage.tokens) for passage in passages)
    counts = np.array([passage.scored for passage in passages])
    agreed = {
        draft.parent.name: unseen.sums(unseen.logits_of(draft, longest), passages)[:, 2]
        for draft in sorted(folder.glob(f"*/{DRAFT}"))
    }
    rows = {
        name: {"agreement": share(own, counts), "our lead": share(agreed["ours"] - own, counts)}
        for name, own in agreed.items()
    }
    rivals = [name for name in rows if name != "ours"]
    conclude(rows, {f"no worse than {name}": rows[name]["our lead"][0] >= 0 for name in rivals})


if __name__ == "__main__":
    main(*sys.argv[1:])
