"""Turns a client's request into the engine's, with the view that makes a reply of its events."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from distill.decode.chain_sampler import ChainSampler
from distill.decode.grammars import Grammar, json_grammar
from distill.engine.request import Request
from distill.formats.recording import Turns as Said
from distill.formats.samples import TOP_K
from distill.server.chat.turn import Turns
from distill.server.infill import Infill, InfillReply, LineLimits, infill_prompt
from distill.server.replies import ChatReply, CompletionReply, Reply
from distill.server.requests import Chat, Completion, Settings
from distill.server.responses import ResponseReply, Responses
from distill.templates.template import Template
from distill.util.errors import BadValue

_ANY_SEED = 2**32 - 1


class ContextFull(BadValue):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"request ({tokens} tokens) exceeds the available context size ({context} tokens), try "
            f"increasing it. --context sets the context window of {context}."
        )
        self.fields = {"type": "exceed_context_size_error", "n_prompt_tokens": tokens}
        self.fields["n_ctx"] = context


@dataclass(frozen=True)
class Job:
    """Has a request for each choice. They are made as they are needed, since each takes memory."""

    requests: Iterator[Request]
    reply: Reply
    said: tuple[Said, Said] = field(default_factory=lambda: ([], []))  # the turns and the tools


@dataclass(frozen=True)
class Defaults:
    """These hold for a request that does not say otherwise."""

    seed: int | None = None
    draft_max: int | None = None
    reasoning_format: str = "deepseek"
    records: bool = False  # Each token's distribution is wanted.


class Answering:
    """`client` is the number of a request's key."""

    def __init__(self, template: Template, name: str, context: int, defaults: Defaults) -> None:
        self.name = name
        self.model = template.model
        self.context = context
        self.turns = Turns(template, defaults.reasoning_format)
        self._defaults = defaults
        self._control = {self.model.text([token]): token for token in self.model.control_tokens}

    def complete(self, asked: Completion, client: int = 0) -> Job:
        given = asked.prompts(self.model.vocab_size)
        prompts = [self.model.tokenize(p, added=True) if isinstance(p, str) else p for p in given]
        if asked.suffix:
            plain = partial(self.model.tokenize, special=False)
            prefixes = (plain(own) if isinstance(own, str) else own for own in given)
            prompts = [infill_prompt(self.model, own, plain(asked.suffix), []) for own in prefixes]
        grammar, shown = _grammar_of(asked), self._shown(asked, [])
        echo = asked.echo and asked.logprobs is not None
        requests = self._requests(asked, client, prompts, grammar, shown, echo=echo)
        return Job(requests, CompletionReply(asked, self.model, self.name, shown))

    def infill(self, asked: Infill, client: int = 0) -> Job:
        prompt, is_cut = asked.tokens(self.model, self.context)
        requests = self._requests(
            asked, client, [prompt], _grammar_of(asked), self._shown(asked, [])
        )
        limited = (replace(request, cut=LineLimits(asked)) for request in requests)
        return Job(limited, InfillReply(asked, self.name, is_truncated=is_cut))

    def chat(self, asked: Chat, client: int = 0) -> Job:
        turn = self.turns.next_of(asked)
        shown = self._shown(asked, turn.layout.markers if turn.is_parsed else [])
        requests = self._requests(asked, client, [turn.prompt], turn.grammar, shown)
        return Job(requests, ChatReply(asked, self.model, self.name, shown, turn), asked.said())

    def respond(self, asked: Responses, client: int = 0) -> Job:
        job = self.chat(asked.as_chat(), client)
        assert isinstance(job.reply, ChatReply)
        return replace(job, reply=ResponseReply(asked, job.reply))

    def _shown(self, asked: Settings, markers: list[str]) -> frozenset[int]:
        """Gives the control tokens that are spelt out, for the parser, a stop or the client."""
        seen = " ".join([*markers, *asked.stops])
        hides = asked.skip_special_tokens
        return frozenset(
            token for text, token in self._control.items() if text in seen or not hides
        )

    def _requests(
        self,
        asked: Settings,
        client: int,
        prompts: list[list[int]],
        grammar: Grammar | None,
        shown: frozenset[int],
        *,
        echo: bool = False,
    ) -> Iterator[Request]:
        """Makes the first at once, so that a bad request is refused before it waits."""
        model, defaults = self.model, self._defaults
        for prompt in prompts:
            if not prompt:
                raise BadValue("the prompt has 0 tokens. Give some text.")
            if len(prompt) >= self.context:
                raise ContextFull(len(prompt), self.context)
        sampling = asked.sampling(model, self.context)
        seed = defaults.seed if asked.seed is None else asked.seed
        seeds = None if seed in (None, -1) else seed
        scope: Hashable = (client, asked.cache_salt) if asked.cache_prompt else object()
        length = defaults.draft_max if asked.draft_max is None else asked.draft_max
        most = math.inf if asked.most_tokens < 0 else asked.most_tokens
        # A model may spell out its end token in a chat.
        spelt_end = filter(None, [model.text([model.eos])] * isinstance(asked, Chat))
        stops = (*asked.stops, *spelt_end)
        prediction = (
            model.tokenize(asked.prediction.text, special=False) if asked.prediction else []
        )

        def request(prompt: list[int], number: int) -> Request:
            own = replace(sampling, seed=_ANY_SEED if seeds is None else (seeds + number) % 2**32)
            is_seeded = seeds is not None
            return Request(
                prompt,
                ChainSampler(
                    model, own, asked.grammar or grammar, repeatable=is_seeded, said=prompt
                ),
                max_tokens=int(min(most, self.context - len(prompt))),
                ends=model.end_tokens,
                spell=lambda token: model.piece(token, token in shown),
                stops=stops,
                draft_max=None if length == "auto" else length,
                prediction=prediction,
                is_seeded=is_seeded,
                logprobs=TOP_K if defaults.records else asked.alternatives,
                echo=echo,
                scope=scope,
                keeps=asked.cache_prompt,
            )

        requests = (request(prompt, number) for prompt in prompts for number in range(asked.n))
        return chain([next(requests)], requests)


def _grammar_of(asked: Settings) -> Grammar | None:
    schema = asked.answer_schema()
    return None if schema is None else json_grammar(schema, strict=asked.is_strict)
