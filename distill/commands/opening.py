"""Opens the engine with the options that `serve` and `chat` take."""

from dataclasses import dataclass
from pathlib import Path

from distill.engine.compatibility import require_compatible
from distill.engine.drafting import Speculating
from distill.engine.drafts import DraftSource, is_fileless
from distill.engine.engine import Engine
from distill.eval.choosing import chosen_draft
from distill.export.cached import as_gguf
from distill.export.tokenizer import vocabulary_of
from distill.formats.rundir import run_draft, stored_run
from distill.llamacpp import Layout, Model, Placement
from distill.llamacpp.contexts import Context, slots_of
from distill.llamacpp.contexts.layout import BATCH, KEPT_STATES, MOST_SLOTS, ranked_rows
from distill.methods import require_readable
from distill.models.locating import locate
from distill.util.errors import DistillError
from distill.util.progress import note

_PART_BYTES = 128 << 30  # Weights times tokens: about a second of reading, on a few cores.
_SMALLEST_PART = 64  # tokens


@dataclass(frozen=True)
class EngineConfig:
    """Without a `context`, it is the model's own, or as much as fits."""

    context: int | None = None
    parallel: int = 1
    history: int = 0
    cached_bytes: int = 0

    def __post_init__(self) -> None:
        for flag, value, least, most in (
            ("--context", 32 if self.context is None else self.context, 32, 1 << 22),
            ("--parallel", self.parallel, 1, MOST_SLOTS),
            ("--history", self.history, 0, 1 << 20),
        ):
            if not least <= value <= most:
                raise DistillError(f"{flag} is {value}. Give a number from {least} to {most}.")


def open_engine(
    target: str | Path,
    draft: str | Path | None,
    placement: Placement,
    thinking: bool | None,
    config: EngineConfig,
) -> Engine:
    if draft is not None and not is_fileless(draft):  # before any weights are fetched
        require_readable(run_draft(draft), locate(target, weights=False))
    path = as_gguf(target)
    source = None if draft is None else _resolved(draft, target, path, placement, thinking)
    weights = source.bytes_beside(path) if source else 0
    cache = source.bytes_a_token(path) if source else 0
    layout = Layout(
        config.parallel,
        speculates=bool(source),
        stretches=True,
        windowed=True,
        shows_layers=bool(source and source.is_head),
        kept_states=KEPT_STATES,
        ranked_rows=ranked_rows(config.parallel, bool(source)),
        one_head=True,
    )
    size = config.context or placement.largest_context(path, layout, lambda n: weights + n * cache)
    offload = placement.offload(path, size, max(weights, size * cache), layout)
    model = Model(path, offload=offload, mtp=bool(source and source.is_own_head))
    model.require_causal()
    slots = slots_of(Context(model, size, placement.threads, layout))
    loaded = source.load_for(model, placement.threads) if source else None
    drafting = Speculating.of(loaded, slots, placement.threads)
    drafting.needs_prediction = not source
    drafting.name = str(source.origin) if source else "only a request's own prediction"
    # Others wait for each part of a prompt, and so does a client that leaves.
    part = min(max(_PART_BYTES // model.step_bytes // 32 * 32, _SMALLEST_PART), BATCH)
    return Engine(
        slots,
        drafting,
        part=BATCH if model.gpu_layers else part,
        cached_bytes=config.cached_bytes,
        history=config.history,
    )


def _resolved(
    draft: str | Path, name: str | Path, target: Path, placement: Placement, thinking: bool | None
) -> DraftSource:
    draft = chosen_draft(draft, name, target, placement, thinking)
    _note_other_mode(draft, thinking)
    if not is_fileless(draft):  # Loading a vocabulary takes half a second.
        require_compatible(target, vocabulary_of(target), draft)
    return DraftSource.of(draft, target, placement.draft_gpu_layers)


def _note_other_mode(draft: str | Path, thinking: bool | None) -> None:
    state = stored_run(Path(draft).expanduser()) if run_draft(draft) != draft else None
    if state and (made := state.settings.thinking) not in (None, thinking):
        flag = "--thinking" if made else "--no-thinking"
        note(f"{draft} was made with {flag}, and guesses best if it is served with that too.")
