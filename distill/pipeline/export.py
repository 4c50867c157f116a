"""The fourth stage quantises the student in several ways, and keeps the fastest as `draft.gguf`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from distill.decode.cost import expected_speedup
from distill.decode.drafters import Drafter
from distill.decode.sampling import Sampler
from distill.decode.timing import ROOM, time_steps
from distill.export.convert import convert, tensor_types
from distill.export.tokenizer import vocabulary_keys
from distill.export.trimming import common_tokens
from distill.formats.cache import Role, Sample, first_tokens, token_uses
from distill.formats.run import Exported, QuantTrial, RunState
from distill.formats.rundir import remove_checkpoint
from distill.llamacpp import Context, Model
from distill.methods.drafting import drafter_for, load
from distill.models.locating import short_name
from distill.models.weights import Weights, model_fingerprint
from distill.pipeline.job import Job
from distill.planner.quant_options import QuantOption, quant_options
from distill.util.files import atomic, remove, scratch_folder
from distill.util.machine import free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered

_JUDGED = 1500, 8000  # The options are compared on between so many tokens of held-out text.
_ROWS = 64  # So many vocabulary-sized distributions are held at once.
_WORTH_IT = 1.01  # A rougher option must gain this much, since timings are noisy.


def export(job: Job, state: RunState) -> Exported:
    config = job.config
    method = job.candidate.method
    student = Weights(config.folder / "student", head=method.family)
    out = config.folder / "draft.gguf"
    keys = vocabulary_keys(job.target if config.loads_target else job.tokenizer_source)
    options = quant_options(student.family, student.shape, config.quant, free_memory())
    uses = (
        token_uses(job.cache().split()[0], student.shape.vocab) if options[-1].head_tokens else None
    )

    def write(option: QuantOption, path: Path) -> None:
        assert state.stages.prune
        convert(
            student.path,
            path,
            option.body,
            family=method.family,
            match=keys,
            name=f"Draft for {short_name(config.teacher.name)}",
            head=option.head,
            f16_layers=method.f16_layers(state.stages.prune),
            head_tokens=common_tokens(keys, option.head_tokens, uses) if option.head_tokens else (),
        )

    if config.loads_target:
        best, tried = _search(job, options, write, out)
    else:
        write(options[0], out)
        best = _trial(options[0])
        tried = []
    remove_checkpoint(config.folder)
    for number in range(len(state.rounds)):
        remove(config.folder / f"start-{number + 1}")
    return Exported(types=tensor_types(out), **best.to_json(), tried=tried)


def _search(
    job: Job, options: list[QuantOption], write: Callable[[QuantOption, Path], None], out: Path
) -> tuple[QuantTrial, list[QuantTrial]]:
    """Times each option and scores it on held-out text. The best is moved to `out`."""
    config = job.config
    placement = config.placement
    judged = int(np.clip(config.seconds or (config.tokens or 0) / 50, *_JUDGED))
    held_out = first_tokens(job.cache().split()[1], judged)
    model = Model(job.target, gpu_layers=placement.gpu_layers)
    target = Context(model, max(map(len, held_out)) + ROOM, placement.threads)
    with scratch_folder(out.parent) as scratch, progress("export") as advance:
        drafters: list[Drafter] = []
        for number, option in enumerate(options):
            advance(number / len(options) / 2, f"{option.body.name}, head {option.head.name}")
            write(option, scratch / f"{number}.gguf")
            draft = load(scratch / f"{number}.gguf", placement.draft_gpu_layers)
            drafters.append(drafter_for(target, draft, target.size, placement.threads, scratch))
        advance(0.5, "measuring each")
        agreements = _agreements(target, drafters, held_out)
        target.rewind(0)
        target.feed(held_out[0]["token"][: max(min(target.size - ROOM, 192), 1)].tolist(), 0)
        timings = time_steps(target, drafters)
        tried: list[QuantTrial] = []
        scores = []
        for option, cost, agreement in zip(options, timings.drafts, agreements, strict=True):
            speedup = expected_speedup(timings.verify, cost, agreement)
            scores.append(speedup if tried else speedup * _WORTH_IT)
            tried.append(_trial(option, cost=cost, agreement=agreement, speedup=speedup))
        models = map(model_fingerprint, (config.folder / "student", job.target))
        question = ["packing", *models, placement.key]
        best = remembered(question, [o.key for o in options], lambda: int(np.argmax(scores)))
        del drafters, draft
        with atomic(out) as result:
            (scratch / f"{best}.gguf").replace(result)
        advance(1, f"{tried[best].body}, head {tried[best].head}")
    return tried[best], tried


def _trial(option: QuantOption, **figures: Any) -> QuantTrial:
    return QuantTrial(
        body=option.body.name, head=option.head.name, head_tokens=option.head_tokens, **figures
    )


def _agreements(target: Context, drafters: list[Drafter], samples: list[Sample]) -> list[float]:
    agreed = np.zeros(len(drafters))
    count = 0
    greedy = Sampler(0, 0)
    for sample in samples:
        tokens = sample["token"].tolist()
        answers = sample["role"] == Role.ANSWER
        if target.states.layers:
            target.rewind(0)
            target.feed_for_states(tokens)
        count += answers.sum()
        for number, drafter in enumerate(drafters):
            drafter.align(tokens, 0)
            for start in range(answers.argmax(), len(tokens), _ROWS):
                rows = slice(start, min(start + _ROWS, len(tokens)))
                probs = drafter.distributions(tokens[: rows.stop], rows.stop - start, greedy)
                hits = probs[np.arange(len(probs)), sample["top"][rows, 0]]
                agreed[number] += hits[answers[rows]].sum()
    return (agreed / count).tolist()
