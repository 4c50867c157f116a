"""Before it is exported, a student is put on 4-bit and 5-bit grids that keep its agreement."""

from dataclasses import dataclass
from math import inf, log
from pathlib import Path
from time import monotonic

import numpy as np

from distill.compute.device import open_device
from distill.decode.cost import expected_speedup
from distill.export.student import write_student
from distill.export.tokenizer import tokenizer_of
from distill.formats.plan import Plan, RunPrediction
from distill.formats.quant import Q4_0, Q8_0, Quant
from distill.formats.run import Rounding, RunState
from distill.models.weights import Weights
from distill.pipeline.job import Job
from distill.pipeline.text import text_of
from distill.train.rounding.student import RoundingConfig, round_student
from distill.util.timed_choices import remembered

_FITTED = 2000, 24_000  # tokens
_LONGEST = 2048  # tokens in a sample
_DRAWN_FROM = 100_000  # tokens
_FITTING_SHARE = 0.75  # of the time
_FITTING_FLOPS = 6  # for each weight and token
_AGREEMENT_PER_KL = 0.2  # SmolLM2-135M loses this much with the 1.7B.
_PRICES = [2.0**power for power in range(-40, -10)]


@dataclass(frozen=True)
class Rounded:
    folder: Path
    types: dict[str, Quant]
    result: Rounding


def round_into(folder: Path, job: Job, state: RunState, seconds: float) -> Rounded:
    """A run that is sized by tokens fits on the most tokens, however long that takes."""
    assert state.stages.prune and state.stages.train
    began = monotonic()
    student = Weights(job.config.folder / "student")
    shape = student.shape
    text = text_of(job, state).for_student(min(shape.context, _LONGEST))
    samples = [own for own in text.samples.spread(_DRAWN_FROM) if own["role"].any()]
    held_out = list(text.held_out)
    flops = _FITTING_SHARE * seconds * state.stages.train.flops_per_second
    fitted = flops / (_FITTING_FLOPS * shape.layers * shape.block_parameters)
    config = RoundingConfig(
        fitted_tokens=_FITTED[1] if job.config.tokens else int(np.clip(fitted, *_FITTED)),
        price=inf if job.config.quant else _price(job),
        first_layer=job.candidate.method.f16_layers(state.stages.prune),
        device=open_device(job.config.placement),
        seed=job.eval_config.seed,
    )
    network, types, result = round_student(student, samples, held_out, config)

    def read(name: str) -> np.ndarray:
        return network.tensors[name].cpu().numpy()

    write_student(folder, student.family, shape, read, tokenizer_of(student.path), student.path)
    result.seconds = monotonic() - began
    return Rounded(folder, types, result)


def _price(job: Job) -> float:
    """It goes by timings, so it is kept to a power of two, which a repeated run finds again."""
    exact = byte_price(job.plan)
    nearest = int(np.argmin(np.abs(np.log(_PRICES) - log(max(exact, _PRICES[0])))))
    question = ["price", job.fingerprints.to_json(), job.plan.student.to_json()]
    question.append(job.config.placement.conditions())
    return _PRICES[remembered(question, list(map(str, _PRICES)), lambda: nearest)]


def byte_price(plan: Plan) -> float:
    """Says how much KL slows the target as much as one more byte of the draft's weights does."""
    same = (plan.method, plan.source, plan.student)
    rows = (row for row in plan.candidates if isinstance(row, RunPrediction))
    costs = {row.quant: row.cost for row in rows if (row.method, row.source, row.student) == same}
    small = costs.get(Q4_0.name, plan.cost)
    large = costs.get(Q8_0.name, plan.cost)
    extra_bytes = plan.student.parameters * (Q8_0.bytes_per_weight - Q4_0.bytes_per_weight)

    def loss(cost: float, agreement: float) -> float:
        return -log(expected_speedup(plan.machine.verify, cost, agreement))

    base = loss(small, plan.agreement)
    per_kl = (base - loss(small, plan.agreement + 0.02)) / 0.02 * _AGREEMENT_PER_KL
    return (loss(large, plan.agreement) - base) / extra_bytes / max(per_kl, 1e-9)
