"""Finds each part's share in a deep cut's agreement, by making the same draft without it.

All starts train on one text, for as many tokens. Any other run that is put in FOLDER, such as
an earlier release's continuation of FOLDER/text, is scored beside them.

Usage: python -m benchmarks.deep_cuts PROMPTS FOLDER TEACHER SIZE TOKENS
"""

import shutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import distill
from benchmarks import unseen
from benchmarks.common import conclude
from distill.data.prompts import read_prompts
from distill.export.cached import as_gguf
from distill.formats.rundir import DRAFT
from distill.llamacpp import Model
from distill.methods.prune import cut
from distill.methods.prune.trace import Trace

ANSWERED = 26  # prompts

STARTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "ours": nullcontext,
    "no-circuit": partial(patch.object, cut, "has_room_to_copy", lambda shape: False),
    "no-fits": partial(patch.object, Trace, "fit", lambda self, batches, prior: prior),
    "random": partial(
        patch.object, Trace, "fit", lambda self, batches, prior: 0.02 * torch.randn_like(prior)
    ),
}


def main(prompts: str | Path, folder: str | Path, teacher: str, size: str, tokens: str) -> None:
    torch.manual_seed(0)
    folder = Path(folder)
    run = partial(distill.run, teacher, size=size, tokens=tokens, quant="Q8_0")
    run(out=folder / "text", until="generate")
    measure = once(cut.measure)  # Every start would find the same importance.
    for name, changed in STARTS.items():
        if not (folder / name).exists():
            shutil.copytree(folder / "text", folder / name)
        with changed(), patch.object(cut, "measure", measure):
            run(out=folder / name, until="export")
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


def once(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    def remembering(*arguments: Any) -> Any:
        results[:] = results or [function(*arguments)]
        return results[0]

    return remembering


def share(parts: np.ndarray, counts: np.ndarray) -> list[float]:
    """Gives the share of all tokens, and its 95% interval over prompts."""
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    bounds = np.quantile(parts[draws].sum(1) / counts[draws].sum(1), [0.025, 0.975])
    return [round(float(x), 3) for x in (parts.sum() / counts.sum(), *bounds)]


if __name__ == "__main__":
    main(*sys.argv[1:])
