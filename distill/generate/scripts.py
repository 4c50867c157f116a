"""Numbers the scripts. Each follows from the seed and its number, so a run can start at any."""

from random import Random

import numpy as np

from distill.data.prompts import Encoder, Prompt
from distill.data.split import DiskPrompts
from distill.generate.capacity import SHORTEST
from distill.generate.conversation import Parts, Script
from distill.generate.prompter import SelfPrompter
from distill.templates.template import Template
from distill.util.errors import DistillError

Prompts = DiskPrompts | list[Prompt]

_MOST_ANSWERS = 8  # to each of the user's prompts
_LEAST_ANSWER = 40  # tokens
_GROWTH = 48  # tokens of prompt for each script. A long one could take all of a short budget.


class Scripts:
    """The user's prompts come first, and so many plain `documents` follow each conversation.

    None is longer than the `context`, nor than `usual` unless a prompt needs that.
    """

    def __init__(
        self,
        template: Template,
        prompts: Prompts,
        seed: int,
        context: int,
        usual: int,
        documents: int = 0,
    ) -> None:
        self._prompter = SelfPrompter(template, for_a_draft=not documents)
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
        elif (tokens := self._asked(conversation)) is None:
            ramp = self._prompter.opening + SHORTEST + _GROWTH * conversation
            parts = self._prompter.conversation(rng, min(length, ramp) - _LEAST_ANSWER)
        elif tokens:
            parts = [tokens, self._prompter.answer()]
            length = min(len(tokens) + length, self._context)
        return Script(parts, length, number, self._seed)

    def _asked(self, number: int) -> list[int] | None:
        """Gives the user's prompt for this conversation, or None if the teacher asks its own."""
        if number < (count := len(self._prompts)):
            return self.first_pass(self._prompts[self._order[number]])
        # A few prompts, answered over and over with nothing between, would be learnt by heart.
        again, is_users = divmod(number - count, 2)
        if not is_users or again >= (_MOST_ANSWERS - 1) * count:
            return None
        return self._encode(self._prompts[self._order[again % count]])
