"""Says what a report comes to, in words and in commands to paste."""

import shlex
from pathlib import Path

from distill.formats.report import DraftReport, Report
from distill.methods import heads
from distill.methods.drafting import LOOKUP, SELF, TRANSLATED, Source, spec_type

_LITTLE_USE = 0.25
_PROMISING = 1.15
_ONLY_OURS = {
    SELF: "skips layers of the target, which stock llama.cpp can't do.",
    TRANSLATED: "has another vocabulary, and was translated through text. Stock llama.cpp needs "
    "it transplanted first, with: distill export --match",
}


def verdict(report: Report) -> str:
    drafts = report.drafts
    plain = report.plain.tokens_per_second
    draft = max(drafts, key=lambda d: (d.name == report.best, d.speedup))
    low, high = draft.speedup_ci95
    figure = f"{draft.speedup:.2f}x (95% interval {low:.2f} to {high:.2f})"
    if report.best:
        advice = f"Use {draft.name}: {figure}, "
        advice += f"from {plain:.1f} to {draft.tokens_per_second:.1f} tokens a second."
        if report.run and draft not in (own := own_drafts(report)):
            advice += f" It beats the draft that this run made, at {own[-1].speedup:.2f}x."
        return advice
    if draft.speedup >= _PROMISING:
        return (
            f"{draft.name} looks faster, at {figure}, but the prompts were too few or too "
            "unlike to be sure. Measure more of them with: distill eval"
        )
    return (
        "Use no draft on this machine: none beats plain decoding beyond the noise. "
        f"The closest is {draft.name}, at {figure}."
    )


def own_drafts(report: Report) -> list[DraftReport]:
    """Picks a run's own drafts, which come first. Its folder stands for the last of them."""
    exported = report.run and report.run.stages.export
    return report.drafts[: 2 if exported and exported.fastest else 1]


def cautions(report: Report) -> list[str]:
    found = []
    if flips := [flip for draft in report.drafts for flip in draft.flips]:
        found.append(
            f"Greedy answers that left plain decoding's: {len(flips)}. Logits vary slightly with "
            "batch size, which can flip a near-tie; the two tokens' logits were at most "
            f"{max(flip.logit_gap for flip in flips):.2f} apart."
        )
    for draft in report.drafts:
        if draft.kind in _ONLY_OURS:
            found.append(f"{draft.name} {_ONLY_OURS[draft.kind]}")
        elif (head := heads().get(draft.kind or "")) and not head.spec_type:
            found.append(f"{draft.name} holds {head.title}, which stock llama.cpp can't load.")
        if draft.name != LOOKUP and draft.model_share < _LITTLE_USE:
            found.append(
                f"{draft.name} was worth running in only {draft.model_share:.0%} of steps, so its "
                f"speed is mostly that of n-grams, which --draft {LOOKUP} gives alone."
            )
        if draft.name == report.best and (draft.llama_server_estimate or 1) < 1:
            found.append(
                f"In stock llama-server, {draft.name} is likely to be slower than no draft: "
                f"about {draft.llama_server_estimate:.2f}x."
            )
    if looping := report.plain.looping_answers:
        found.append(f"Answers that end in a loop, which flatters any draft: {looping}.")
    if (steal := report.machine.steal) > 0.1:
        found.append(f"The host took up to {steal:.0%} of the CPU, so the times are unreliable.")
    return found


def worth_running(report: Report) -> list[DraftReport]:
    return [d for d in report.drafts if d in own_drafts(report) or d.name == report.best]


def commands(
    target: Path,
    draft: Source,
    kind: str,
    fixed: int | None,
    length: int,
    modes: tuple[bool | None, bool | None],
) -> dict[str, str]:
    """Says how to run a draft. llama-server needs a `length` even if none is `fixed`.

    `modes` say whether thinking was asked for, and whether the template then thinks.
    """
    asked, thinks = modes
    ours: list[object] = ["distill", "serve", "--target", target, "--draft", draft]
    if asked is not None:
        ours.append("--thinking" if asked else "--no-thinking")
    found = {"draftsmith": ours + (["--draft-max", fixed] if fixed else [])}
    if spec := spec_type(kind):
        found["llama-server"] = stock = ["llama-server", "-m", target, "--spec-type", spec]
        if isinstance(draft, Path):
            stock += ["-md", draft]
        if kind != LOOKUP:  # Older builds stop drafting early unless p-min is given.
            stock += ["--spec-draft-n-max", fixed or length, "--spec-draft-p-min", 0]
        if thinks is False:  # Left alone, it thinks wherever it can.
            stock += ["--reasoning", "off"]
    return {program: shlex.join(map(str, words)) for program, words in found.items()}
