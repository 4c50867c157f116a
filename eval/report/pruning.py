"""Lays out what `distill prune` found, as tables and as a plot."""

from importlib.resources import files
from math import log10
from pathlib import Path

import jinja2

from distill.eval.report import plots
from distill.eval.report.plots import Axis
from distill.eval.report.tables import Rows
from distill.formats.pruning import Analysis, Pruned
from distill.pruning.dropping import show_layers
from distill.util.errors import DistillError
from distill.util.files import write_text
from distill.util.units import show_count

_MARK = "<!-- draftsmith -->"
_BAR = 30  # characters
_LEAST = 1e-4  # A logarithmic scale ends here.


def importance_table(report: Pruned) -> Rows:
    places = [str(n) for n, (start, end) in enumerate(report.spans) for _ in range(start, end)]
    rows = zip(places, report.layer_importance, _bars(report.layer_importance), strict=True)
    return [
        ["teacher layer", "goes into", "importance", ""],
        *(
            [str(layer), "dropped" if layer in report.dropped else place, f"{share:.1%}", bar]
            for layer, (place, share, bar) in enumerate(rows)
        ),
    ]


def scored_text(report: Pruned) -> str:
    return f"{report.scored_tokens:,} held-out tokens of {report.text or 'prose and code'}"


def scores_table(report: Pruned) -> Rows:
    def without(layers: list[int]) -> str:
        return f", without {show_layers(frozenset(layers))}" if layers else ""

    names = {
        "teacher": "the teacher",
        "plain": f"plain cut{without(report.plain_dropped)}"
        + (f", with {report.experts.after} experts" if report.experts else ""),
        "repaired": f"{report.repair}{without(report.dropped)}",
        "distilled": f"then distilled on {show_count(report.trained_tokens)} tokens",
    }
    return [
        ["model", "perplexity", "KL", "top-1"],
        *(
            [names[name], f"{score.perplexity:,.2f}", f"{score.kl:.3f}", f"{score.agreement:.3f}"]
            for name, score in report.scores.items()
        ),
    ]


def choices(report: Pruned) -> dict[str, Rows]:
    """Gives what was tried on held-out text, under a title for each table."""
    found = {}
    if len(report.candidates or ()) > 1:
        rows = ([str(c.layers), str(c.experts), f"{c.kl:.3f}"] for c in report.candidates or ())
        found["Cuts of that size, before any repair"] = [["layers", "experts", "KL"], *rows]
    if experts := report.experts:
        ranked = sorted(experts.kl.items(), key=lambda pair: pair[1])
        rows = ([name, f"{kl:.3f}"] for name, kl in ranked)
        found[f"The experts were chosen by {experts.ranking}"] = [["ranking", "KL"], *rows]
    return found


def experts_table(use: list[list[float]]) -> Rows:
    """Gives the share of each layer's output that its strongest experts make."""
    counts = sorted({max(len(use[0]) * quarters // 4, 1) for quarters in (1, 2, 3)})
    ranked = ((layer, sorted(own, reverse=True)) for layer, own in enumerate(use) if any(own))
    return [
        ["layer", *(f"its best {count} experts" for count in counts)],
        *([str(n), *(f"{sum(own[:count]):.0%}" for count in counts)] for n, own in ranked),
    ]


def series(report: Analysis) -> dict[str, dict[str, float]]:
    """Gives losses by the layers that were dropped, under a title for each kind of drop."""
    found = {"KL without each layer": {str(n): kl for n, kl in enumerate(report.layer_kl)}}
    if size := report.block_size:
        title = f"KL without {size} adjacent layers, by the first of them"
        found[title] = {f"{n}-{n + size - 1}": kl for n, kl in enumerate(report.block_kl)}
    return found


def losses_table(losses: dict[str, float]) -> Rows:
    rows = zip(losses.items(), _bars([*losses.values()]), strict=True)
    return [["without", "KL", ""], *([name, f"{kl:.3f}", bar] for (name, kl), bar in rows)]


def require_replaceable_plot(path: Path) -> None:
    if path.suffix.lower() != ".svg":
        raise DistillError(
            f"--analyse writes only a plot, and {path} is no .svg. Give --out layers.svg."
        )
    if path.exists() and (path.is_dir() or _MARK.encode() not in path.read_bytes()):
        raise DistillError(f"{path} exists and is not a plot of ours. Choose another --out.")


def write_plot(report: Analysis, path: Path) -> None:
    charts = []
    for title, losses in series(report).items():
        heights = _logarithms([*losses.values()])
        x = Axis.covering(0, len(report.layer_kl) - 1, plots.LEFT + 10, plots.RIGHT - 10, 1)
        y = Axis.covering(min(heights) - 0.1, max(heights), plots.BOTTOM, plots.TOP, 1)
        charts.append((title, x, y, [*zip(losses.items(), heights, strict=True)]))
    source = (files(__package__) / "importance.svg").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    use = [sorted(enumerate(own), key=lambda pair: -pair[1]) for own in report.expert_use or ()]
    write_text(path, template.render(charts=charts, use=use, frame=plots))


def _logarithms(values: list[float]) -> list[float]:
    return [log10(max(value, _LEAST)) for value in values]


def _bars(values: list[float]) -> list[str]:
    heights = _logarithms(values)
    floor = min(heights) - 0.1
    lengths = (round(_BAR * (height - floor) / (max(heights) - floor)) for height in heights)
    return [("#" * length).ljust(_BAR, ".") for length in lengths]
