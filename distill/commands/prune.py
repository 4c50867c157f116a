from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distill.data.split import Data
from distill.export.cached import as_gguf
from distill.export.student import write_student
from distill.formats.cache import Cache
from distill.llamacpp import Model, place
from distill.methods.prune.needs import pruning_work
from distill.methods.prune.shapes import shallower, student_shape
from distill.models.weights import Weights, open_model
from distill.util.budget import Allowance
from distill.util.errors import DistillError, require_extra
from distill.util.files import atomic, scratch_folder, write_json
from distill.util.machine import require_disk, require_memory
from distill.util.units import parse_count


def prune_model(
    teacher: str | Path,
    out: str | Path,
    *,
    size: str | int | None = None,
    layers: int | None = None,
    data: Sequence[str | Path] = (),
    tokens: str | int = "12k",
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Cuts `teacher` to `size` parameters or to `layers`, into the transformers folder `out`.

    The teacher writes `tokens` of text to measure on, answering the prompts in `data` first.
    Returns both shapes, `layer_importance`, and `perplexity` on held-out text before and after.
    """
    options = dict(locals())
    out = Path(out)
    count = parse_count(tokens)
    placement = place(device, threads, gpu_layers, 0)
    if (size is None) == (layers is None):
        raise DistillError("give one of --size and --layers, such as --size 25%.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise DistillError(f"{out} exists and is not empty. Choose another --out.")
    prompts = Data(data).training
    weights = open_model(teacher)
    big = weights.shape
    small = (
        shallower(big, layers or 0) if size is None else student_shape(weights.family, big, size)
    )
    work = pruning_work(big, small, count)
    require_memory(work.memory, "pruning", "Lower --size or --tokens.")
    require_disk(work.disk, out)
    require_extra("train", "pruning")
    if weights.fetch():
        return prune_model(**options)

    from distill.compute.device import open_device
    from distill.generate.generate import fill_cache
    from distill.methods.prune.cut import cut
    from distill.methods.prune.perplexity import perplexity

    where = open_device(placement)
    target = Model(as_gguf(teacher), gpu_layers=placement.gpu_layers)
    with atomic(out) as result, scratch_folder(out.parent) as scratch:
        cache = Cache(scratch, "")
        allowance = Allowance(tokens=count)
        fill_cache(weights, target, prompts, cache, allowance, placement=placement, seed=abs(seed))
        samples, held_out = cache.split()
        made = cut(weights, small, samples, where, scratch, seed)
        write_student(result, weights.family, made.shape, made.read, target, weights.path)
        report = {
            "format": 1,
            "out": str(out),
            "teacher": big.summary().to_json(),
            "student": small.summary().to_json(),
            **made.result.to_json(),
            "perplexity": {
                "before": perplexity(weights, held_out, where),
                "after": perplexity(Weights(result), held_out, where),
            },
        }
        write_json(result / "prune.json", report)
    return report
