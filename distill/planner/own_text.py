"""Gives the prompts that a run is planned, chosen and measured on, if the user has any say."""

from collections.abc import Sequence

from distill.data.prompts import Prompt, built_in_prompts
from distill.data.split import Data
from distill.eval.audition import audition_prompts
from distill.eval.translating import translated
from distill.generate.variations import Manner
from distill.planner.config import RunConfig

_LONGEST = 300  # characters. Longer prompts are slow to translate.


def for_the_plan(config: RunConfig) -> list[Prompt]:
    """No draft has trained yet, so any of the user's rows will do."""
    return config.examples or _in_language(config, [*map(Prompt.of, audition_prompts())])


def to_choose_on(config: RunConfig, data: Data) -> list[Prompt]:
    """None of these is trained on, or measured on."""
    return data.choosing if config.examples else for_the_plan(config)


def to_measure_on(config: RunConfig) -> list[Prompt]:
    return _in_language(config, built_in_prompts())


def manner_of(config: RunConfig, data: Data) -> Manner:
    """Says how the teacher should prompt itself."""
    if not config.language:
        return Manner(data.examples)
    request = f"Answer in {config.language}."
    if config.examples:
        return Manner(data.examples, request)
    seeds = [*map(Prompt.of, audition_prompts("more_prompts"))]
    return Manner(_in_language(config, seeds), request)


def _in_language(config: RunConfig, prompts: Sequence[Prompt]) -> list[Prompt]:
    """A prompt that can't be translated asks for an answer in the language."""
    if not (language := config.language):
        return []
    short = [own for own in prompts if len(own.messages[0]["content"]) <= _LONGEST]
    texts = [own.messages[0]["content"] for own in short]
    found = [""] * len(texts)
    if file := config.loadable:
        found = translated(config.placement.load(file), texts, language, config.placement.threads)
    return [
        Prompt.of(new or f"{text}\n\nAnswer in {language}.", own.category)
        for own, text, new in zip(short, texts, found, strict=True)
    ]
