"""Gives the report's tables as rows of text, for the terminal and the page alike."""

from distill.eval.report.training import shown_settings
from distill.eval.report.verdict import own_drafts
from distill.formats.record import ShapeSummary
from distill.formats.report import BreakEven, Report
from distill.formats.run import Generated
from distill.methods import METHODS
from distill.util.units import show_count, show_duration, show_shares

Rows = list[list[str]]  # the first is the header


def drafts_table(report: Report) -> Rows:
    header = ["draft", "length", "agree", "accept", "breaks even at", "per step", "tokens/s"]
    header += ["speed-up", "95% interval", "same"]
    speed = f"{report.plain.tokens_per_second:.1f}"
    rows = [header]
    for draft in sorted(report.drafts, key=lambda draft: -draft.speedup):
        rows.append([
            draft.name,
            str(draft.draft_max or "auto"),
            f"{draft.agreement:.2f}",
            f"{draft.acceptance:.2f}",
            _break_even(draft.break_even),
            f"{draft.tokens_per_step:.2f}",
            f"{draft.tokens_per_second:.1f}",
            f"{draft.speedup:.2f}x",
            "{:.2f}-{:.2f}".format(*draft.speedup_ci95),
            "" if draft.identical is None else f"{draft.identical:.0%}",
        ])  # fmt: skip
    return [*rows, ["none", "", "", "", "", "1.00", speed, "1.00x", "", ""]]


def _break_even(point: BreakEven | None) -> str:
    if not point:
        return ""
    return "never" if point.acceptance > 1 else f"{point.acceptance:.2f} of {point.length}"


def categories_table(report: Report) -> Rows:
    drafts = report.drafts
    rows = [["category", "prompts", *(draft.name for draft in drafts)]]
    for name, first in drafts[0].by_category.items():
        figures = (draft.by_category[name] for draft in drafts)
        cells = (f"{own.speedup:.2f}x ({own.agreement:.2f})" for own in figures)
        rows.append([name, str(first.prompts), *cells])
    return rows


def conditions(report: Report) -> str:
    machine = report.machine
    plain = report.plain
    sampling = f"temperature {report.temperature:g}" if report.temperature else "greedy"
    if report.thinking is not None:
        sampling += ", thinking" if report.thinking else ", not thinking"
    offload = f", GPU layers {machine.gpu_layers}" if machine.gpu_layers else ""
    bound = ""
    if machine.ceiling:
        bound = f"A free, perfect draft would give {machine.ceiling:.1f}x here. "
    return (
        f"{report.prompts} prompts, up to {report.max_tokens} tokens each, {sampling}, on "
        f"{machine.cpu} ({machine.threads} threads{offload}). {bound}"
        "Speeds leave out the prompt: "
        f"the first token takes {plain.prompt_seconds / report.prompts:.2f}s with no draft, "
        + ", ".join(
            f"{d.prompt_seconds / report.prompts:.2f}s with {d.name}" for d in report.drafts
        )
        + "."
    )


def shape_line(shape: ShapeSummary) -> str:
    layers = "1 layer" if shape.layers == 1 else f"{shape.layers} layers"
    return (
        f"{show_count(shape.parameters)} parameters: {layers}, width "
        f"{shape.hidden}, heads {shape.heads}/{shape.kv_heads}, FFN {shape.ffn}"
    ) + f", {shape.experts} experts" * bool(shape.experts)


def _text_line(text: Generated) -> str:
    given = {
        "recorded tokens": text.recorded_tokens,
        "tokens of an earlier run": text.reused_tokens,
        "tokens of a corpus": text.corpus_tokens,
        "tokens that a smaller model wrote": text.writer_tokens,
    }
    rate = f"tokens, {text.tokens_per_second:.0f} a second on {text.engine}"
    counts = given | {rate: text.tokens - sum(given.values())}
    return "; ".join(f"{show_count(count)} {what}" for what, count in counts.items() if count)


def run_card(report: Report) -> Rows:
    """Says how the run's draft was made, as label and value."""
    run = report.run
    assert run and run.stages.generate and run.stages.train and run.stages.export
    text = run.stages.generate
    train = run.stages.train
    types = show_shares(run.stages.export.types)
    if trimmed := run.stages.export.head_tokens:
        types += f"; head trimmed to {show_count(trimmed)} tokens in our decoder"
    title_of = METHODS[run.method].title_of
    seconds = {title_of(name): stage.seconds for name, stage in run.stages.done.items()}
    if rounding := run.stages.export.rounding:
        later = {name: seconds.pop(name) for name in ("export", "eval")}
        later["export"] -= rounding.seconds
        seconds |= {"round": rounding.seconds} | later
    times = (f"{name} {show_duration(spent)}" for name, spent in seconds.items())
    own = own_drafts(report)[-1]
    rows = {
        "teacher": shape_line(run.teacher),
        "method": f"{run.method}, from {run.plan.source}",
        "student": f"{shape_line(run.student)}; {types}",
        "text": _text_line(text),
        "training": f"{show_count(train.tokens)} tokens; held-out agreement "
        f"{train.curve[0].agreement:.3f} to {train.agreement:.3f}",
        "time": f"{show_duration(run.seconds)} ({', '.join(times)})",
        "predicted": f"{run.plan.speedup:.2f}x at agreement {run.plan.agreement:.2f}; "
        f"measured {own.speedup:.2f}x at {own.agreement:.2f}",
    }
    if train.settings:
        rows["settings"] = ", ".join(
            f"{name} {value}" for name, value in shown_settings(train).items()
        )
    if rounding:
        rows["rounding"] = f"KL from the unrounded student {rounding.kl:.3f}"
    if fastest := run.stages.export.fastest:
        rows["fastest"] = (
            f"{own.name} is the student at {fastest.body}, in its own tokens. "
            "The run's folder stands for it as a --draft"
        )
    if run.prompts == "data":
        rows["prompts"] = "held-out rows of --data"
    if run.prompts == "language":
        rows["prompts"] = "the built-in ones, as the teacher translated them"
    return [[label, value] for label, value in rows.items()]
