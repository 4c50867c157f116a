"""Has the teacher write into the cache, on the writer that suits the machine."""

from collections.abc import Sequence

from distill.formats.cache import Cache
from distill.formats.run import Generated
from distill.generate.choosing import writer_for
from distill.generate.filling import fill_with
from distill.generate.scripts import Prompts
from distill.generate.server import Server
from distill.generate.variations import Manner
from distill.llamacpp import Model, Placement
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance


def fill_cache(
    teacher: Weights,
    target: Model,
    prompts: Prompts,
    cache: Cache,
    allowance: Allowance,
    *,
    placement: Placement,
    seed: int,
    layers: Sequence[int] = (),
    server: Server | None = None,
    template: Template | None = None,
    documents: int = 0,
    manner: Manner | None = None,
    brief: int | None = None,
) -> Generated:
    """The user's prompts come first. The cache's features are the inputs of `layers`.

    The teacher writes so many plain `documents` after each conversation. A `template` stands in
    for the `target`'s own.
    """
    writer = writer_for(teacher, target, placement, layers, server, allowance.tokens)
    template = template or Template(target)
    return fill_with(writer, template, prompts, cache, allowance, seed, documents, manner, brief)
