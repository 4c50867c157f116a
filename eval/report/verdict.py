"""What a report comes to, in words and in commands to paste."""

import shlex
from pathlib import Path

from distill.eval.figures import Figures, Report
from distill.llamacpp import MEDUSA
from distill.methods.loading import EAGLE3, LOOKUP, SELF, TRANSLATED, Source

_LITTLE_USE, _PROMISING = 0.25, 1.15
_ONLY_OURS = {
    SELF: "skips layers of the target, which stock llama.cpp can't do.",
    MEDUSA: "holds Medusa heads, which stock llama.cpp can't load.",
    TRANSLATED: "has another vocabulary, and was translated through text. Stock llama.cpp needs "
    "it transplanted first, with: distill export --match",
}


def verdict(report: Report) -> str:
    drafts, plain = report["drafts"], report["plain"]["tokens_per_second"]
    draft = max(drafts, key=lambda d: (d["name"] == report["best"], d["speedup"]))
    low, high = draft["speedup_ci95"]
    figure = f"{draft['speedup']:.2f}x (95% interval {low:.2f} to {high:.2f})"
    if report["best"]:
        beaten = "run" in report and draft is not drafts[0]
        return (
            f"Use {draft['name']}: {figure}, "
            f"from {plain:.1f} to {draft['tokens_per_second']:.1f} tokens a second."
            + beaten
            * f" It beats the draft that this run made, at {drafts[0]['speedup']:.2f}x."
        )
    if draft["speedup"] >= _PROMISING:
        return (
            f"{draft['name']} looks faster, at {figure}, but the prompts were too few or too "
            "unlike to be sure. Measure more of them with: distill eval"
        )
    return (
        "Use no draft on this machine: none beats plain decoding beyond the noise. "
        f"The closest is {draft['name']}, at {figure}."
    )


def cautions(report: Report) -> list[str]:
    found = []
    if flips := [flip for draft in report["drafts"] for flip in draft["flips"]]:
        found.append(
            f"Greedy answers that left plain decoding's: {len(flips)}. Logits vary slightly with "
            "batch size, which can flip a near-tie; the two tokens' logits were at most "
            f"{max(flip['logit_gap'] for flip in flips):.2f} apart."
        )
    for draft in report["drafts"]:
        if limit := _ONLY_OURS.get(draft.get("kind")):
            found.append(f"{draft['name']} {limit}")
        if draft["name"] != LOOKUP and (share := draft.get("model_share", 1)) < _LITTLE_USE:
            found.append(
                f"{draft['name']} was worth running in only {share:.0%} of steps, so its speed is "
                f"mostly that of n-grams, which --draft {LOOKUP} gives alone."
            )
        if draft["name"] == report["best"] and (draft.get("llama_server_estimate") or 1) < 1:
            found.append(
                f"In stock llama-server, {draft['name']} is likely to be slower than no draft: "
                f"about {draft['llama_server_estimate']:.2f}x."
            )
    if looping := report["plain"]["looping_answers"]:
        found.append(f"Answers that end in a loop, which flatters any draft: {looping}.")
    if (steal := report["machine"]["steal"]) > 0.1:
        found.append(f"The host took up to {steal:.0%} of the CPU, so the times are unreliable.")
    return found


def worth_running(report: Report) -> list[Figures]:
    """The first draft, which is a run's own, and the best."""
    return [d for i, d in enumerate(report["drafts"]) if i == 0 or d["name"] == report["best"]]


def commands(
    target: Path, draft: Source, kind: str, fixed: int | None, length: int
) -> dict[str, str]:
    """How to run a draft. llama-server needs a `length` even if none is `fixed`."""
    ours: list[object] = ["distill", "serve", "--target", target, "--draft", draft]
    found = {"draftsmith": ours + (["--draft-max", fixed] if fixed else [])}
    stock: list[object] = ["llama-server", "-m", target, "--spec-type"]
    if kind == LOOKUP:
        found["llama-server"] = [*stock, "ngram-simple"]
    elif kind not in _ONLY_OURS:  # older builds stop drafting early unless p-min is given
        stock += ["draft-eagle3" if kind == EAGLE3 else "draft-simple", "-md", draft]
        found["llama-server"] = [*stock, "--spec-draft-n-max", length, "--spec-draft-p-min", 0]
    return {program: shlex.join(map(str, words)) for program, words in found.items()}
