"""Has a writer fill the cache, until the allowance is spent."""

from dataclasses import replace

from distill.formats.cache import Cache
from distill.formats.run import Generated
from distill.formats.samples import ROW
from distill.generate import capacity
from distill.generate.conversation import Script
from distill.generate.scripts import Prompts, Scripts
from distill.generate.shards import sharded
from distill.generate.stream import Stream
from distill.generate.variations import Manner
from distill.generate.writer import Writer
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.progress import note, progress
from distill.util.units import show_count


def fill_with(
    writer: Writer,
    template: Template,
    prompts: Prompts,
    cache: Cache,
    allowance: Allowance,
    seed: int,
    documents: int = 0,
    manner: Manner | None = None,
    brief: int | None = None,
) -> Generated:
    """The user's prompts come first. So many plain `documents` follow each conversation."""
    usual = capacity.longest_conversation(allowance.tokens)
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
