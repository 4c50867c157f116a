"""Has the teacher write into the cache, until the allowance is spent."""

from collections.abc import Sequence
from dataclasses import replace

from distill.formats.cache import Cache
from distill.formats.run import Generated
from distill.formats.samples import ROW
from distill.generate import capacity
from distill.generate.choosing import writer_for
from distill.generate.conversation import Script
from distill.generate.scripts import Prompts, Scripts
from distill.generate.server import Server
from distill.generate.shards import sharded
from distill.generate.stream import Stream
from distill.generate.variations import Manner
from distill.llamacpp import Model, Placement
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.progress import note, progress
from distill.util.units import show_count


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
    usual = capacity.longest_conversation(allowance.tokens)
    template = template or Template(target)
    scripts = Scripts(template, prompts, seed, writer.context, usual, documents, manner, brief)
    typical = capacity.typically_written(allowance.tokens, scripts.longest_answer)
    keeps = cache.row != ROW

    def script(number: int) -> Script:
        return replace(scripts[number], keeps_features=keeps)

    with progress("generate") as advance:
        stream = Stream(writer, script, typical, allowance, cache.scripts, cache.written, advance)
        for shard in sharded(stream):
            cache.append(shard, stream.taken)
            allowance.saved()
            keeps = cache.row != ROW
        rate = stream.rate
        advance(1, f"{show_count(cache.written)} tokens, {rate:.0f} a second on {writer.name}")
    writer.close()
    if unusable := str(scripts.first_pass.skipped):
        note(f"In --data:{unusable}")
    return Generated(engine=writer.name, tokens=cache.written, tokens_per_second=rate)
