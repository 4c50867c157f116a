"""Sets a pruned student's agreement beside its rivals', such as the target's own small sibling.

Agreement is the chance that the target accepts a guess, at any token of its own answers: greedy
ones, and ones at temperature 0.7. Stock llama-server must also accept some of each run's guesses.

Usage: python -m benchmarks.siblings PROMPTS TARGET LLAMA_SERVER STUDENT RIVAL...
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks import unseen
from benchmarks.common import conclude, share
from benchmarks.servers import ask, peer_flags, serving
from distill.data.prompts import Prompt, read_prompts
from distill.export.cached import as_gguf
from distill.formats.rundir import is_run, run_draft
from distill.llamacpp import Model

TEMPERATURES = (0, 0.7)
SERVED = 4  # prompts


def accepted(logits: unseen.Logits, passage: unseen.Passage, temperature: float) -> float:
    """A draw from the draft is accepted with the mean of min(1, q / p) over the target's tokens."""
    wanted = passage.tokens[-passage.scored :]
    given = logits(passage.tokens[:-1], passage.scored)
    if not temperature:
        return float((given.argmax(1) == wanted).sum())
    own = [unseen.chances(row, temperature)[t] for row, t in zip(given, wanted, strict=True)]
    return float(np.minimum(np.divide(own, passage.chances), 1).sum())


def served(server: str, target: Path, draft: Path, prompts: list[Prompt]) -> float:
    """Gives the share of its guesses that llama-server accepts."""
    flags = ["--spec-type", "draft-simple", "--spec-draft-n-max", 1, "--spec-draft-p-min", 0]
    with serving([server, "-m", target, "-md", draft, *flags, *peer_flags(1024)]) as url:
        timings = [ask(url, prompt.messages, 0, unseen.ANSWER).timings for prompt in prompts]
    taken, drafted = (
        sum(t.get(key, 0) for t in timings) for key in ("draft_n_accepted", "draft_n")
    )
    return round(taken / max(drafted, 1), 3)


def main(prompts: str | Path, target: str | Path, server: str, *drafts: str) -> None:
    asked = read_prompts(prompts)
    model = Model(file := as_gguf(target))
    answers = {heat: unseen.answers(asked, model, temperature=heat) for heat in TEMPERATURES}
    longest = max(len(passage.tokens) for own in answers.values() for passage in own)
    rows: dict[str, dict[str, object]] = {}
    targets = {}
    ours = {}
    for name in drafts:
        logits = unseen.logits_of(draft := as_gguf(run_draft(name)), longest)
        row = rows[name] = {}
        for heat, passages in answers.items():
            counts = np.array([passage.scored for passage in passages])
            own = np.array([accepted(logits, passage, heat) for passage in passages])
            lead = share(ours.setdefault(heat, own) - own, counts)
            row[f"agreement at {heat}"] = share(own, counts)
            if name != drafts[0]:
                row[f"our lead at {heat}"] = lead
                targets[f"ahead of {name} at {heat}"] = lead[1] > 0
        if is_run(name):
            row["accepted by llama-server"] = rate = served(server, file, draft, asked[:SERVED])
            targets[f"{name} speculates in llama-server"] = rate > 0
    conclude(rows, targets)


if __name__ == "__main__":
    main(*sys.argv[1:])
