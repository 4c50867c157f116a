"""Says what a report comes to, in words and in commands to paste."""

import shlex
from pathlib import Path

from distill.engine.drafts import LOOKUP, SELF, TRANSLATED
from distill.formats.report import DraftReport, Gain, Report
from distill.llamacpp.devices.offload import Offload
from distill.methods import heads

_FEWEST_PROMPTS = 4
_WIDE = 0.1  # An interval that is narrower shows a tie.
_LITTLE_USE = 0.25
_PROMISING = 1.15
_STILL_RISING = 0.005  # in agreement, over the second half of training
_COSTLY = 0.2  # target steps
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
        figure += f", from {plain:.1f} to {draft.tokens_per_second:.1f} tokens a second"
        return _winner(report, draft, figure)
    if draft.speedup >= _PROMISING:
        return (
            f"{draft.name} looks faster, at {figure}, but the prompts were too few or too "
            "unlike to be sure. Measure more of them with: distill eval"
        )
    return (
        "Use no draft on this machine: none beats plain decoding beyond the noise. "
        f"The closest is {draft.name}, at {figure}."
    )


def gains(report: Report) -> list[str]:
    """Says what a run gained over its start, on each kind of text."""
    is_own = report.general_gain or (report.run and report.run.prompts != "other")
    texts = {"your text" if is_own else "the measured prompts": report.gain}
    texts["general text"] = report.general_gain
    return [_gain(text, gain) for text, gain in texts.items() if gain]


def _gain(text: str, gain: Gain) -> str:
    low, high = gain.ratio_ci95
    said = (
        f"On {text}, the draft is {gain.ratio:.2f} times as fast as {gain.start} ({low:.2f} to "
        f"{high:.2f}), and agrees on {gain.agreement:.2f} against {gain.start_agreement:.2f}."
    )
    if gain.prompts < _FEWEST_PROMPTS or (low <= 1 <= high and high - low > _WIDE):
        counted = f"{gain.prompts} prompts are" if gain.prompts > 1 else "One prompt is"
        return f"{said} {counted} too few to tell. Measure more with: distill eval --prompts FILE"
    return f"{said} That is a tie." if low <= 1 <= high else said


def _winner(report: Report, best: DraftReport, figure: str) -> str:
    """A run's own two files are not each other's rivals."""
    own = own_drafts(report) if report.run else []
    rivals = [d for d in report.drafts if d is not best and not (d in own and best in own)]
    rivals.sort(key=lambda draft: -draft.speedup)
    if tied := [draft for draft in rivals if report.leads[draft.name][0] <= 1]:
        return (
            f"A tie. {best.name} gives {figure}, but its gap to {_listed(tied)} is within the "
            f"noise of {report.prompts} prompts."
        )
    beaten = f" It beats {_listed(rivals)} beyond the noise." if rivals else ""
    return f"Use {best.name}: {figure}.{beaten}"


def _listed(drafts: list[DraftReport]) -> str:
    *others, last = (f"{draft.name} ({draft.speedup:.2f}x)" for draft in drafts)
    return f"{', '.join(others)} and {last}" if others else last


def improvements(report: Report) -> list[str]:
    """Says what would make a run's draft faster, going by how its training went."""
    run = report.run
    if not (run and run.stages.train and run.stages.generate):
        return []
    own = own_drafts(report)[-1]
    curve = run.stages.train.curve
    ways = []
    halfway = max(point.agreement for point in curve[: len(curve) // 2 + 1])
    if run.stages.train.agreement - halfway > _STILL_RISING:
        ways.append(
            "Its agreement was still rising. Repeat the command with twice the --budget or "
            "--tokens, and it goes on from here."
        )
    if (own.cost or 0) > _COSTLY and run.method not in heads():
        ways.append(
            f"A guess costs {own.cost:.2f} of the target's step. A head's costs far less, but "
            "it needs a long run: --method eagle3"
        )
    if not run.stages.generate.recorded_tokens:
        ways.append(
            "Train it on what you really ask: serve with --record DIR, then run with --data DIR "
            "and another --out."
        )
    return ways


def offered(draft: DraftReport) -> dict[str, str]:
    """Gives its commands, by where they run. llama-server's is left out unless it should gain."""
    found = {"in our decoder": draft.commands["draftsmith"]}
    if "llama-server" in draft.commands and (estimate := draft.llama_server_estimate or 0) >= 1:
        found[f"in stock llama-server, at about {estimate:.2f}x"] = draft.commands["llama-server"]
    return found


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
        elif (head := heads().get(draft.kind or "")) and "llama-server" not in draft.commands:
            found.append(
                f"{draft.name} holds {head.title}, which stock llama.cpp can't load for this "
                "target. Only our decoder runs it."
            )
        if draft.name != LOOKUP and draft.model_share < _LITTLE_USE:
            found.append(
                f"{draft.name} was worth running in only {draft.model_share:.0%} of steps, so its "
                f"speed is mostly that of n-grams, which --draft {LOOKUP} gives alone."
            )
        if draft in worth_running(report) and (draft.llama_server_estimate or 1) < 1:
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
    """The winner comes first."""
    drafts = [d for d in report.drafts if d in own_drafts(report) or d.name == report.best]
    return sorted(drafts, key=lambda draft: draft.name != report.best)


def commands(
    target: Path,
    draft: Path | str,
    spec: str | None,
    fixed: int | None,
    length: int,
    modes: tuple[bool | None, bool | None],
    offload: Offload,
) -> dict[str, str]:
    """Says how to run a draft. llama-server needs a `length` even if none is `fixed`.

    `spec` is llama-server's name for its kind, if that can run it. `modes` say whether thinking was
    asked for, and whether the template then thinks.
    """
    asked, thinks = modes
    ours: list[object] = ["distill", "serve", "--target", target, "--draft", draft]
    if asked is not None:
        ours.append("--thinking" if asked else "--no-thinking")
    if offload.cpu_moe:
        ours += ["--n-cpu-moe", offload.cpu_moe]
    if offload.moe_cache:
        ours += ["--moe-cache", f"{offload.moe_cache >> 20}MiB"]
    if offload.quantises_cache:
        ours += ["--cache-type", offload.cache_type]
    found = {"draftsmith": ours + (["--draft-max", fixed] if fixed else [])}
    if spec:
        found["llama-server"] = stock = ["llama-server", "-m", target, "--spec-type", spec]
        if isinstance(draft, Path):
            stock += ["-md", draft]
        if draft != LOOKUP:  # Older builds stop drafting early unless p-min is given.
            stock += ["--spec-draft-n-max", fixed or length, "--spec-draft-p-min", 0]
        if offload.cpu_moe:
            stock += ["--cpu-moe"] if offload.cpu_moe < 0 else ["--n-cpu-moe", offload.cpu_moe]
        if offload.moe_cache:
            stock += ["--moe-cache-mib", offload.moe_cache >> 20]
        if offload.quantises_cache:
            stock += ["-ctk", offload.cache_type, "-ctv", offload.cache_type]
        if thinks is False:  # Left alone, it thinks wherever it can.
            stock += ["--reasoning", "off"]
    return {program: shlex.join(map(str, words)) for program, words in found.items()}
