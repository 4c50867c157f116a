"""A writer fills in many scripts at once, and gives each one's sample as it ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from distill.formats.samples import Sample
from distill.generate.conversation import Conversation, Script
from distill.llamacpp import Model
from distill.util.errors import DistillError

Finished = dict[int, Sample]  # by the script's number


class Writer(ABC):
    name: str
    at_once: int  # conversations
    context: int  # tokens in one
    # Its text repeats only if it is given the same scripts at the same steps.
    depends_on_batch = False
    steps_alone = 1  # One of several workers takes so many between two meetings.
    fault: DistillError | None = None  # This is why it wrote nothing for some script.

    @property
    @abstractmethod
    def written(self) -> int:
        """Counts the teacher's tokens in the conversations that are under way."""

    @abstractmethod
    def step(self, new: list[Script]) -> Finished:
        """Starts the `new` ones, and takes all a little further."""

    @abstractmethod
    def stop(self) -> Finished:
        """Ends those under way where they are. It then goes on as a new writer would."""

    def close(self) -> None:
        """Frees whatever this object's end would not."""
        return None


class ConversationWriter(Writer):
    """Holds its conversations in this process."""

    def __init__(self, teacher: Model) -> None:
        self.teacher = teacher
        self.live: list[Conversation] = []

    @property
    def written(self) -> int:
        return sum(conversation.written for conversation in self.live)

    def step(self, new: list[Script]) -> Finished:
        for script in new:
            self.live.append(conversation := Conversation(script, self.teacher))
            if not conversation.finished:
                self._start(conversation)
        if not all(conversation.finished for conversation in self.live):
            self._advance()
        finished = [conversation for conversation in self.live if conversation.finished]
        if finished:
            self.live = [conversation for conversation in self.live if not conversation.finished]
        return _samples(finished)

    def stop(self) -> Finished:
        self._clear()
        stopped, self.live = self.live, []
        return _samples(stopped)

    @abstractmethod
    def _start(self, conversation: Conversation) -> None: ...

    @abstractmethod
    def _advance(self) -> None: ...

    @abstractmethod
    def _clear(self) -> None: ...


def _samples(conversations: Iterable[Conversation]) -> Finished:
    return {conversation.script.number: conversation.sample() for conversation in conversations}
