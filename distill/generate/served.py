"""Writes on a server, where each conversation has one request open at a time."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

from distill.generate.client import Refused
from distill.generate.conversation import Conversation
from distill.generate.endpoint import Endpoint, Step
from distill.generate.server import Server
from distill.generate.writer import ConversationWriter
from distill.llamacpp import Model
from distill.util.progress import note

_MOST_ASKED = 256  # tokens. A server knows nothing of loops, or of the time that is left.
_PATIENCE = 1  # second


class ServedWriter(ConversationWriter):
    name = "a server"

    def __init__(self, server: Server, teacher: Model, context: int) -> None:
        super().__init__(teacher)
        self._endpoint = Endpoint(server, teacher)
        self.at_once = self._endpoint.requests_at_once
        self.context = context
        self._ready: list[Conversation] = []
        self._asked: dict[Conversation, int] = {}  # for so many tokens
        self._replies: SimpleQueue[tuple[Conversation, list[Step] | Exception]] = SimpleQueue()
        self._refused = 0

    def close(self) -> None:
        if self._refused:
            note(f"{self._refused} conversations were cut short, because {self.fault}")

    def _start(self, conversation: Conversation) -> None:
        self._ready.append(conversation)

    def _advance(self) -> None:
        while self._ready:
            conversation = self._ready.pop()
            self._asked[conversation] = min(conversation.left, _MOST_ASKED)
            Thread(target=self._ask, args=(conversation,), daemon=True).start()  # for Ctrl-C
        with suppress(Empty):
            self._take(*self._replies.get(timeout=_PATIENCE))

    def _clear(self) -> None:
        while self._asked:
            self._take(*self._replies.get())
        self._ready = []

    def _ask(self, conversation: Conversation) -> None:
        request = conversation.tokens, self._asked[conversation], conversation.turn.temperature
        try:
            seed = int(conversation.rng.integers(1 << 30))
            self._replies.put((conversation, self._endpoint.complete(*request, seed)))
        except Exception as error:
            self._replies.put((conversation, error))

    def _take(self, conversation: Conversation, reply: list[Step] | Exception) -> None:
        asked = self._asked.pop(conversation)
        if isinstance(reply, Refused):  # most likely too long for the server's context
            self.fault = reply
            self._refused += 1
            conversation.end()
        elif isinstance(reply, Exception):
            raise reply
        else:
            tokens, top = [step.token for step in reply], [step.top for step in reply]
            ended = reply and conversation.take(tokens, top, [step.logprob for step in reply])
            if not ended and len(reply) < asked:  # The reply left a token in doubt.
                conversation.end_turn(whole=False)
        if not conversation.finished:
            self._ready.append(conversation)
