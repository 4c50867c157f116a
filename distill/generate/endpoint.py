"""Asks a teacher behind OpenAI's completions route, in token ids.

The protocol names tokens by their text. llama-server adds ids, vLLM gives them when asked, and
SGLang gives them on another route.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import PurePath
from typing import Any

import numpy as np

from distill.formats.samples import TOP_K, Sample
from distill.generate import sglang
from distill.generate.client import MOST_REQUESTS, Client, Refused
from distill.generate.server import Server
from distill.llamacpp import Model
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.progress import note

_FEWER = (20, 5)  # top tokens: vLLM's default limit, and OpenAI's
_PROBE = "def f(x):\n    return 12345 * x  # naïve café, 東京\n\nThe weather in Paris today is"
_BY_ID = "token_id:"
_LISTED = 20  # models, in an error
# Unset ones would come from the model's own defaults.
_NO_PENALTIES = {"repetition_penalty": 1, "repeat_penalty": 1}
_NO_PENALTIES |= {"frequency_penalty": 0, "presence_penalty": 0}


@dataclass(frozen=True)
class Step:
    token: int
    top: np.ndarray  # [TOP_K], the likeliest first
    logprob: np.ndarray  # minus infinity beyond what the server gave


class Endpoint:
    """Making one checks that the server gives log-probabilities, in `teacher`'s tokens."""

    def __init__(self, server: Server, teacher: Model) -> None:
        self._client = Client(server.url)
        self._teacher = teacher
        self.url = self._client.url
        self._top_k = TOP_K
        self._tempers = False
        try:
            listed = self._served_model(server)
            self._model = listed["id"]
            self._is_sglang = listed.get("owned_by") == "sglang"
            self._check_tokenizer(self._first_reply())
            self._tempers = self._tempers_logprobs()
        except (KeyError, IndexError, TypeError, AttributeError):
            raise self._no_logprobs() from None

    @cached_property
    def requests_at_once(self) -> int:
        """llama-server queues what exceeds its slots, and then reads each prompt again."""
        with suppress(Refused, KeyError, TypeError, ValueError):
            return min(max(int(self._client.ask("/props")["total_slots"]), 1), MOST_REQUESTS)
        return MOST_REQUESTS

    def complete(self, prompt: list[int], most: int, temperature: float, seed: int) -> list[Step]:
        """It ends early at a token that the server's reply leaves in doubt."""
        sampling = {"temperature": temperature}
        if self._tempers and 0 < temperature < 1:  # a like effect, with honest log-probabilities
            sampling = {"temperature": 1, "top_p": (1 + temperature) / 2}
        try:
            return self._steps(self._reply(prompt, most, seed=seed, **sampling))
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise self._no_logprobs() from None

    def scored(self, sample: Sample) -> Sample:
        """Gives text that it did not write its distributions, through vLLM's `prompt_logprobs`."""
        sample = sample.copy()
        reply = self._reply(sample["token"].tolist(), 1, prompt_logprobs=self._top_k)
        try:
            _, *given = reply["choices"][0]["prompt_logprobs"]
            for row, ranks in zip(sample[:-1], given, strict=True):
                known = (token for token in ranks if int(token) < self._teacher.vocab_size)
                step = self._step(0, {int(token): ranks[token]["logprob"] for token in known})
                row["top"], row["logprob"] = step.top, step.logprob
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise DistillError(
                f"{self.url} gives no prompt_logprobs, so it can't score --text. "
                "Serve the teacher with vLLM, or leave out --teacher-url."
            ) from None
        return sample[:-1]

    def _reply(self, prompt: str | list[int], most: int, **fields: float) -> dict[str, Any]:
        body = {"model": self._model, "prompt": prompt, "max_tokens": most, "logprobs": self._top_k}
        unfiltered = {"top_k": TOP_K, "top_p": 1, "min_p": 0, "temperature": 0}
        exact = {"return_tokens_as_token_ids": True, "skip_special_tokens": False}
        exact["watermarking"] = False  # vLLM's would bend the choice of tokens.
        body |= unfiltered | _NO_PENALTIES | exact | fields
        if self._is_sglang:
            return sglang.complete(self._client, body)
        return self._client.ask("/v1/completions", body)

    def _steps(self, reply: dict[str, Any]) -> list[Step]:
        given = reply["choices"][0]["logprobs"]
        steps = []
        if given is None and reply["usage"]["completion_tokens"] <= 1:
            return []
        if "content" in given:
            listed = [
                (entry["id"], [(rank["id"], rank["logprob"]) for rank in entry["top_logprobs"]])
                for entry in given["content"]
            ]
            if len(listed) < reply["usage"]["completion_tokens"]:
                # llama-server lists only the last token of a character that takes several.
                listed = listed[: len(list(takewhile(self._stands_alone, given["content"])))]
        else:
            listed = [
                (self._id(name), [(self._id(other), value) for other, value in ranks.items()])
                for name, ranks in zip(given["tokens"], given["top_logprobs"], strict=True)
            ]
        for token, ranks in listed:
            known = {t: value for t, value in ranks if 0 <= t < self._teacher.vocab_size}
            if not (known and 0 <= token < self._teacher.vocab_size):
                break
            steps.append(self._step(token, known))
        return steps

    def _stands_alone(self, entry: dict[str, Any]) -> bool:
        return bytes(entry["bytes"]) == self._teacher.piece(entry["id"])

    def _step(self, token: int, ranks: dict[int, float]) -> Step:
        top = sorted(ranks, key=ranks.__getitem__, reverse=True)[:TOP_K]
        logprob = np.full(TOP_K, -np.inf)
        logprob[: len(top)] = np.maximum([ranks[t] for t in top], -1e4)
        rarest = (t for t in reversed(range(self._teacher.vocab_size)) if t not in ranks)
        return Step(token, np.array([*top, *islice(rarest, TOP_K - len(top))]), logprob)

    def _id(self, name: str) -> int:
        """Gives -1 if no one token has that text."""
        if name.startswith(_BY_ID) and name.removeprefix(_BY_ID).isdecimal():
            return int(name.removeprefix(_BY_ID))
        return self._ids.get(name, -1)

    @cached_property
    def _ids(self) -> dict[str | None, int]:
        # A byte token has the text of an ordinary one, which comes later and so wins.
        return {self._text(token): token for token in range(self._teacher.vocab_size)}

    def _text(self, token: int) -> str | None:
        text = self._teacher.text([token])
        return None if "\ufffd" in text else text

    def _served_model(self, server: Server) -> dict[str, Any]:
        """Another size of the same family would pass every check, so it never guesses."""
        models = {model["id"]: model for model in self._client.ask("/v1/models")["data"]}
        if server.model:
            names = [name for name in models if name == server.model]
        else:
            names = [n for n in models if len(models) == 1 or _stem(n) == _stem(server.teacher)]
        if len(names) != 1:
            raise DistillError(
                f"it is not clear which model at {self.url} is {server.model or server.teacher}. "
                f"Give --teacher-model, with one of: {', '.join(list(models)[:_LISTED])}."
            )
        return models[names[0]]

    def _first_reply(self) -> dict[str, Any]:
        for fewer in _FEWER:
            with suppress(Refused):
                return self._reply(_PROBE, 8)
            note(f"{self.url} refused the top {self._top_k} tokens, so {fewer} are asked for.")
            self._top_k = fewer
        return self._reply(_PROBE, 8)

    def _check_tokenizer(self, by_text: dict[str, Any]) -> None:
        """The server must count our text as we do, and treat our ids as it treats that text."""
        tokens = Template(self._teacher).encode_start(_PROBE)
        if abs((counted := by_text["usage"]["prompt_tokens"]) - len(tokens)) > 1:  # BOS may differ
            raise self._foreign(f"it reads {len(tokens)} of our tokens as {counted}")
        by_ids = self._reply(tokens, 8)
        expected = self._steps(by_text)
        steps = self._steps(by_ids)
        if not (expected and steps) or not {*expected[0].top[:3]} & {*steps[0].top[:3]}:
            raise self._foreign("it goes on from our token ids unlike from their text")
        spelt = b"".join(self._teacher.piece(step.token, special=False) for step in steps)
        ours = spelt.decode(errors="ignore").strip()
        theirs = by_ids["choices"][0]["text"].strip()
        if not theirs.startswith(ours):
            raise self._foreign(f"the ids of its {theirs!r} are our {ours!r}")

    def _tempers_logprobs(self) -> bool:
        """SGLang, by default, reports the distribution after the temperature."""
        replies = (self._reply(_PROBE, 1, temperature=heat, top_k=1) for heat in (1, 0.5))
        warm, cold = (np.ptp(self._steps(reply)[0].logprob[:4]) for reply in replies)
        return bool(cold > 1.5 * warm)

    def _foreign(self, evidence: str) -> DistillError:
        return DistillError(
            f"the model at {self.url} has another tokenizer than the teacher: {evidence}. "
            "Serve the teacher there, or give the model that it serves as --teacher."
        )

    def _no_logprobs(self) -> DistillError:
        return DistillError(
            f"{self.url} gives no top log-probabilities on /v1/completions. "
            "Serve the teacher with vLLM, SGLang or llama-server."
        )


def _stem(name: str) -> str:
    return PurePath(name).name.lower().removesuffix(".gguf")
