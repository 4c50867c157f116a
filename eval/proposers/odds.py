"""The chance that a guess is accepted, learnt from every token that the target chooses."""

import math
from collections.abc import Sequence
from operator import mul

from distill.eval.drafters.lookup import Match
from distill.eval.sampling import Guess
from distill.eval.tree import Node

# Where learning starts: fits to SmolLM2-135M drafting for the 1.7B on the built-in prompts.
_LOOKUP = (-2.7, 1.0, 1.9, 0.35)
_FAVOURITE = (0.05, 1.2, 0.1, 0.05, 0.3, 0.0)
_DRAWN = (-1.05, 0.65, 1.65, -0.25, 0.7, -0.1)

_TRUST, _MOST_TRUST = 20.0, 300.0  # in a weight, as its precision: at first, and for ever
_UNRANKED = 0.02  # the confidence of a token that the model did not name


class Logistic:
    """Online regression by Newton steps, which soon correct an overconfident draft."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights, self._trust = list(weights), [_TRUST] * len(weights)

    def chance(self, features: Sequence[float]) -> float:
        score = sum(map(mul, self._weights, features))
        return 1 / (1 + math.exp(-min(max(score, -20), 20)))

    def learn(self, features: Sequence[float], hit: bool) -> None:
        chance = self.chance(features)
        curvature, error = chance * (1 - chance), hit - chance
        for i, x in enumerate(features):
            if x:
                self._trust[i] = min(self._trust[i] + curvature * x * x, _MOST_TRUST)
                self._weights[i] += error * x / self._trust[i]


class Odds:
    """For one way of sampling. Each method also has `node` learn from the token that follows it."""

    def __init__(self, drawn: bool) -> None:
        self._lookup, self._model = Logistic(_LOOKUP), Logistic(_DRAWN if drawn else _FAVOURITE)

    def of_match(self, node: Node, match: Match) -> float:
        features = (
            1,
            math.log(match.length),
            match.followed / match.seen,
            math.log(match.followed),
        )
        node.learners.append(lambda token: self._lookup.learn(features, token == match.token))
        return self._lookup.chance(features)

    def of_guess(self, node: Node, guess: Guess, copied: dict[int, float]) -> dict[int, float]:
        """Weighs the model's guess together with lookup's token and its chance, if it has one."""
        evidence, first = sum(copied.values()), guess.token
        features = {
            token: (
                1,
                min(max(math.log(confidence / (1.001 - confidence)), -5), 5),
                token == first,
                token in copied,
                evidence * (token in copied),
                evidence * (token not in copied),
            )
            for token, confidence in (dict.fromkeys(copied, _UNRANKED) | guess.confidence).items()
        }

        def learn(chosen: int) -> None:
            for token, row in features.items():
                self._model.learn(row, token == chosen)

        node.learners.append(learn)
        chances = {token: self._model.chance(row) for token, row in features.items()}
        total = max(sum(chances.values()), 1)
        return {token: chance / total for token, chance in chances.items()}
