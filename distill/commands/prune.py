import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distill.data.split import Data
from distill.formats.cache import Cache
from distill.generate import plan
from distill.llamacpp import Model, gpu_layers_for
from distill.methods.files import as_gguf, write_student
from distill.models.weights import Weights, open_model
from distill.util.budget import Allowance
from distill.util.errors import DistillError, require_extra
from distill.util.files import atomic, write_json
from distill.util.machine import Placement, require_disk, require_memory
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
    out, count, placement = Path(out), parse_count(tokens), Placement(device, threads, gpu_layers)
    if (size is None) == (layers is None):
        raise DistillError("give one of --size and --layers, such as --size 25%.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise DistillError(f"{out} exists and is not empty. Choose another --out.")
    prompts = Data(data).training
    offloaded = gpu_layers_for(device, gpu_layers)
    weights = open_model(teacher)
    big = weights.shape
    small = (
        plan.shallower(big, layers or 0)
        if size is None
        else plan.student_shape(weights.family, big, size)
    )
    require_memory(plan.pruning_memory(big, small, count), "pruning", "Lower --size or --tokens.")
    require_disk(plan.pruning_disk(big, small, count), out)
    require_extra("train", "pruning")

    from distill.compute.device import open_device
    from distill.generate.generate import generate
    from distill.methods.prune.cut import cut
    from distill.methods.prune.perplexity import perplexity

    where = open_device(placement)
    target = Model(as_gguf(teacher), gpu_layers=offloaded)
    with atomic(out) as result, tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        cache = Cache(Path(scratch), "")
        generate(
            weights,
            target,
            prompts,
            cache,
            Allowance(tokens=count),
            placement=placement,
            seed=abs(seed),
        )
        samples, held_out = cache.split()
        made = cut(weights, small, samples, where, Path(scratch), seed)
        write_student(result, weights.family, made.shape, made.read, target, weights.path)
        report = {
            "format": 1,
            "out": str(out),
            "teacher": big.summary(),
            "student": small.summary(),
            **made.summary(),
            "perplexity": {
                "before": perplexity(weights, held_out, where),
                "after": perplexity(Weights(result), held_out, where),
            },
        }
        write_json(result / "prune.json", report)
    return report
