"""Plots a head's agreement against its teacher's tokens, by training on parts of a run's text.

Each smaller head is made afresh, with as many passes over its part as the run made over the whole.

Usage: python -m benchmarks.scaling RUN PROMPTS PLOT.svg
"""

import sys
import tempfile
from math import log2
from pathlib import Path

import numpy as np
import torch

from benchmarks.agreement import scores, share
from benchmarks.common import conclude
from distill.data.prompts import read_prompts
from distill.eval.report import plots
from distill.export.convert import common_tokens, convert, vocabulary_keys
from distill.formats.cache import Cache, Sample, token_uses
from distill.llamacpp import Model
from distill.methods.eagle3.layout import EAGLE3, HeadShape
from distill.methods.eagle3.learner import HeadStudent
from distill.methods.eagle3.start import first_head
from distill.methods.files import write_student
from distill.models.weights import Weights
from distill.train import recipe
from distill.train.trainer import Trainer
from distill.util.budget import Allowance
from distill.util.files import read_json, write_text
from distill.util.units import show_count

PARTS = (16, 4)  # one in so many of the run's conversations


def head_from(
    target: Path, shape: HeadShape, texts: tuple[list[Sample], list[Sample]], tokens: int, out: Path
) -> None:
    keys, device = vocabulary_keys(target), torch.device("cpu")
    ids = np.array(common_tokens(keys, shape.draft_vocab, token_uses(texts[0], shape.vocab)))
    read = first_head(Weights(target), shape, ids, texts[0], device, 0)
    start, end, saved = (out.with_suffix(f".{name}") for name in ("start", "end", "checkpoint"))
    write_student(start, EAGLE3, shape, read, Model(target, vocab_only=True), target, ids)
    student = HeadStudent(start, device)
    Trainer(student, *texts, seed=0).train(Allowance(tokens=tokens), recipe.for_head, saved)
    student.save(end)
    convert(end, out, "Q8_0", match=keys)


def plot(points: dict[int, float]) -> str:
    x = plots.Axis([log2(min(points) / 1.5), log2(max(points) * 1.5)], plots.LEFT, plots.RIGHT)
    y = plots.Axis.covering(min(points.values()), max(points.values()), plots.BOTTOM, plots.TOP)
    spots = {tokens: (x(log2(tokens)), y(agreed)) for tokens, agreed in points.items()}
    line = " ".join(f"{across},{up}" for across, up in spots.values())
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {plots.WIDTH} {plots.HEIGHT}" '
        f'width="{plots.WIDTH}" font-family="sans-serif" font-size="12" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(f'<path d="M{plots.LEFT} {y(tick)}H{plots.RIGHT}" stroke="#ddd"/>'
          f'<text x="24" y="{y(tick) + 4}">{tick:.2f}</text>' for tick in y.ticks),
        f'<polyline points="{line}" fill="none" stroke="#26b" stroke-width="2"/>',
        *(f'<circle cx="{across}" cy="{up}" r="4" fill="#26b"/>'
          f'<text x="{across}" y="{plots.BOTTOM + 16}">{show_count(tokens)}</text>'
          for tokens, (across, up) in spots.items()),
        '<text x="50%" y="244">top-1 agreement, by tokens that the teacher wrote</text></svg>\n',
    ])  # fmt: skip


def main(run: Path, prompts: Path, picture: Path) -> None:
    report, shape = read_json(run / "report.json"), Weights(run / "student").shape
    assert isinstance(shape, HeadShape)
    target = Path(report["drafts"][0]["commands"]["llama-server"].split()[2])
    name = read_json(run / "cache/index.json")["fingerprint"]
    samples, held_out = Cache(run / "cache", name, shape.features).split()
    rounds = [done["trained_tokens"] for done in report["run"]["rounds"]]
    trained = sum(rounds) + report["run"]["stages"]["train"]["tokens"]
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        heads = {part: Path(scratch, f"{part}.gguf") for part in PARTS}
        for part, path in heads.items():
            head_from(target, shape, (samples[::part], held_out[:12]), trained // part, path)
        heads[1] = run / "draft.gguf"
        table = scores(target, list(heads.values()), read_prompts(prompts))
    figures = {
        sum(int(np.count_nonzero(s["role"])) for s in samples[::part]): share(table[:, n], table)
        for n, part in enumerate(heads)
    }
    points = {tokens: found["share"] for tokens, found in figures.items()}
    write_text(picture, plot(points))
    rising = list(points.values()) == sorted(points.values())
    conclude({"prompts": len(table), "by tokens": figures}, {"more text helps": rising})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
