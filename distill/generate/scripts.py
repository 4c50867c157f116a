"""Numbers the scripts. Each follows from the seed and its number, so a run can start at any."""

from random import Random

import numpy as np

from distill.data.prompts import Encoder, Prompt
from distill.data.split import DiskPrompts
from distill.generate.capacity import SHORTEST
from distill.generate.conversation import Parts, Script, Write
from distill.generate.prompter import SelfPrompter, any_temperature
from distill.generate.variations import Manner, varied
from distill.templates.template import Template
from distill.util.errors import DistillError

Prompts = DiskPrompts | list[Prompt]

_MOST_ANSWERS = 8  # to each of the user's prompts
_AGAIN_EVERY = 4  # conversations
_GENERAL_EVERY = 8
_ROOM_IN_A_LANGUAGE = 160  # tokens. The long prompts quote English text.
_LEAST_ANSWER = 40  # tokens
_ANSWERS = 5  # A conversation of the teacher's own has room for so many of its longest.
_GROWTH = 48  # tokens of prompt for each script. A long one could take all of a short budget.


class Scripts:
    """The user's prompts come first, and so many plain `documents` follow each conversation.

    None is longer than the `context`, nor than `usual` unless a prompt needs that. Answers to the
    teacher's general prompts may be `brief`, with so many tokens at most.
    """

    def __init__(
        self,
        template: Template,
        prompts: Prompts,
        seed: int,
        context: int,
        usual: int,
        documents: int = 0,
        manner: Manner | None = None,
        brief: int | None = None,
    ) -> None:
        self._manner = manner = manner or Manner()
        self._template = template
        self._prompter = SelfPrompter(
            template, for_a_draft=not documents, request=manner.request, brief=brief
        )
        self.longest_answer = self._prompter.longest_answer
        self._prompts = prompts
        self._seed = seed
        self._context = context
        self._documents = documents
        # A long system prompt, such as a thinking model's, must not crowd out the text.
        self._usual = min(self._prompter.opening + usual, context)
        self._order = np.random.default_rng(seed).permutation(len(prompts))
        room = context - _LEAST_ANSWER
        self.first_pass = Encoder(template, room)
        self._encode = encode = Encoder(template, room)
        if len(prompts) and not any(map(encode, prompts)):
            raise encode.refusal or DistillError(
                f"no prompt of --data fits in the teacher's {max(room, 0)} tokens. Shorten them."
            )

    def __getitem__(self, number: int) -> Script:
        """A prompt that can't be used leaves its script without parts."""
        rng = Random(f"{self._seed} {number}")
        conversation, document = divmod(number, 1 + self._documents)
        length = self._usual
        parts: Parts = []
        if document:
            parts = self._prompter.document(rng)
        elif (tokens := self._asked(conversation)) is not None:
            parts = [tokens, self._prompter.answer()] if tokens else []
            length = min(len(tokens) + length, self._context)
        elif len(self._manner.examples) and not self._is_general(conversation):
            asked = varied(self._template, self._manner, self._prompter.sentence_ends, rng)
            given = sum(own.most if isinstance(own, Write) else len(own) for own in asked)
            if asked and given + _LEAST_ANSWER <= self._context:
                parts = [*asked, self._prompter.answer(any_temperature(rng))]
            length = min(given + length, self._context)
        else:
            length = min(length, self._prompter.opening + _ANSWERS * self.longest_answer)
            room = SHORTEST + _GROWTH * conversation
            room = min(room, _ROOM_IN_A_LANGUAGE) if self._manner.request else room
            ramp = self._prompter.opening + room
            parts = self._prompter.conversation(rng, min(length, ramp) - _LEAST_ANSWER)
        return Script(parts, length, number, self._seed)

    def _asked(self, number: int) -> list[int] | None:
        """Gives the user's prompt for this conversation, or None if the teacher asks its own."""
        if number < (count := len(self._prompts)):
            return self.first_pass(self._prompts[self._order[number]])
        # A few prompts, answered over and over with nothing between, would be learnt by heart.
        again, turn = divmod(number - count, _AGAIN_EVERY)
        if turn != 1 or again >= (_MOST_ANSWERS - 1) * count:
            return None
        return self._encode(self._prompts[self._order[again % count]])

    def _is_general(self, number: int) -> bool:
        """Without prompts of the user's, the examples are only translations, and few."""
        every = 2 if self._manner.request and not len(self._prompts) else _GENERAL_EVERY
        return (number - len(self._prompts)) % every == every - 1
