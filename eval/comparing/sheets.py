"""Puts the same texts, tasks and prompts to one GGUF after another. The teacher comes first."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np

from distill.data.prompts import Prompt, built_in_prompts
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting
from distill.engine.engine import Engine
from distill.engine.events import End
from distill.engine.request import Request
from distill.eval.comparing.tasks import Task, tasks
from distill.eval.comparing.texts import Passage, own_passages, score_of, sums_of
from distill.export.convert import tensor_types
from distill.families.metadata import file_summary
from distill.formats.gguf_file import gguf_bytes
from distill.formats.pruning import Sheet
from distill.llamacpp import Layout, Model, Placement, Slot, open_plain
from distill.llamacpp.contexts import Context, slots_of
from distill.templates.template import Template
from distill.util.progress import progress

CHAT, OWN_PROMPTS, OWN_TEXT = "chat", "your prompts", "your text"

_CONTEXT = 2048
_ANSWER = 128  # tokens
_LINE = 32  # tokens, of a task's answer
_AT_ONCE = 16
_SAMPLES = 3  # of each kind of prompt are shown side by side
_TIMED_PROMPT, _TIMED_STEPS = 256, 48  # tokens


class Paper:
    """`prompts` and `corpus` are the user's own, and nothing was fitted on them."""

    def __init__(
        self, placement: Placement, prompts: Sequence[Prompt], corpus: list[list[int]]
    ) -> None:
        self.shown: list[Prompt] = []
        self._placement = placement
        self._prompts = {CHAT: built_in_prompts(), OWN_PROMPTS: prompts}
        self._corpus = corpus
        self._passages: dict[str, list[Passage]] = {}

    def sheet_of(self, path: Path, title: str, quant: str | None = None) -> Sheet:
        model = self._placement.load(path, _CONTEXT)
        template = Template(model, thinking=False)
        with progress("compare") as advance:
            advance(0, f"{title} answers")
            answers = self._answers(template) if self._passages else self._teach(template)
            advance(0.3, f"{title} does the tasks")
            marks = self._marks(template)
            advance(0.5, f"{title} reads")
            slot = open_plain(model, _CONTEXT, self._placement.threads)
            sums = {
                kind: np.array([sums_of(slot, passage) for passage in passages])
                for kind, passages in self._passages.items()
                if passages
            }
            sums["all"] = np.concatenate([*sums.values()])
            writing, reading = _speeds(slot, self._passages["prose"][0].tokens)
            advance(1, title)
        return Sheet(
            quant=quant or next(iter(tensor_types(path))),
            bytes=gguf_bytes(path),
            parameters=file_summary(model.file).parameters,
            tokens_per_second=writing,
            prompt_tokens_per_second=reading,
            texts={kind: score_of(rows) for kind, rows in sums.items()},
            tasks=marks,
            answers=answers,
        )

    def _teach(self, template: Template) -> list[str]:
        """The teacher's answers are the chat that every model is scored on."""
        model = template.model
        room = min(_CONTEXT, model.trained_context) - _ANSWER
        self._passages = own_passages(model)
        shown = []
        for kind, prompts in self._prompts.items():
            asked = [(p, tokens) for p in prompts if 0 < len(tokens := p.tokens(template)) < room]
            answers = self._written(model, [tokens for _, tokens in asked], _ANSWER)
            pairs = zip(asked, answers, strict=True)
            self._passages[kind] = [Passage(own + new, len(own)) for (_, own), new in pairs]
            self.shown += [prompt for prompt, _ in asked[:_SAMPLES]]
            shown += answers[:_SAMPLES]
        self._passages[OWN_TEXT] = [Passage(tokens) for tokens in self._corpus]
        return [_text(model, answer) for answer in shown]

    def _answers(self, template: Template) -> list[str]:
        prompts = [prompt.tokens(template) for prompt in self.shown]
        return [_text(template.model, a) for a in self._written(template.model, prompts, _ANSWER)]

    def _marks(self, template: Template) -> dict[str, list[int]]:
        given = tasks()
        prompts = [_prompt(template, task) for task in given]
        answers = self._written(template.model, prompts, _LINE, ("\n",))
        lines = (_text(template.model, answer).partition("\n")[0] for answer in answers)
        right = Counter(t.kind for t, line in zip(given, lines, strict=True) if t.is_right(line))
        return {kind: [right[kind], n] for kind, n in Counter(t.kind for t in given).items()}

    def _written(
        self, model: Model, prompts: list[list[int]], most: int, stops: tuple[str, ...] = ()
    ) -> list[list[int]]:
        if not prompts:
            return []
        size, count = max(map(len, prompts)) + most, min(len(prompts), _AT_ONCE)
        cells = sum(sorted(map(len, prompts))[-count:]) + 2 * most * count
        layout = Layout(count, cells - size, kept_states=0, only_grows=True)
        engine = Engine(slots_of(Context(model, size, self._placement.threads, layout)), Drafting())
        ends, greedy = model.end_tokens, Sampler(0, 0)
        # A recurrent state can't go back to what two prompts share.
        scopes = range(len(prompts)) if model.is_recurrent else [None] * len(prompts)
        sequences = [
            engine.submit(Request(prompt, greedy, most, ends, model.piece, stops, scope=scope))
            for prompt, scope in zip(prompts, scopes, strict=True)
        ]
        while not engine.is_idle:
            for _, event in engine.step():
                if isinstance(event, End) and event.error:
                    raise event.error
        return [sequence.answer for sequence in sequences]


def _prompt(template: Template, task: Task) -> list[int]:
    asked = template.render([{"role": "user", "content": task.question}])
    tokens = template.encode_start(asked + "\n" * (not template.source) + task.opening)
    return tokens[_LINE - template.model.trained_context :]


def _text(model: Model, answer: list[int]) -> str:
    return model.text([token for token in answer if token not in model.end_tokens])


def _speeds(slot: Slot, text: list[int]) -> tuple[float, float]:
    """Gives the tokens a second of plain decoding, and of reading a prompt."""
    tokens = cycle(text)
    prompt = list(islice(tokens, min(_TIMED_PROMPT, slot.size - _TIMED_STEPS)))
    slot.rewind(0)
    times = []
    for part in (prompt, *([token] for token in islice(tokens, _TIMED_STEPS))):
        began = perf_counter()
        slot.feed(part)
        times.append(perf_counter() - began)
    return 1 / float(np.median(times[1:])), len(prompt) / times[0]
