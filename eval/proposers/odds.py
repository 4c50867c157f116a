"""The chance that a guess is accepted, learnt from every token that the target chooses."""

import math
from collections.abc import Sequence
from operator import mul

from distill.eval.drafters.lookup import Match
from distill.eval.sampling import Guess
from distill.eval.tree import Node

# Where learning starts: fits to SmolLM2-135M drafting for the 1.7B on the built-in prompts.
_LOOKUP = (-2.5, 1.2, 1.2, 0.3)
_FAVOURITE = (0.0, 0.8, 0.3, 0.0, 1.0, -1.0)
_DRAWN = (0.0, 0.6, 1.0, 0.0, 1.0, -1.0)

_BIAS_RATE, _RATE = 0.06, 0.01
_UNRANKED = 0.02  # the confidence of a token that the model did not name


class Logistic:
    """Regression by stochastic gradient descent. The bias moves fastest, to follow the text."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._bias, *self._weights = weights

    def chance(self, features: Sequence[float]) -> float:
        score = self._bias + sum(map(mul, self._weights, features))
        return 1 / (1 + math.exp(-min(max(score, -20), 20)))

    def learn(self, features: Sequence[float], hit: bool) -> None:
        error = hit - self.chance(features)
        self._bias += _BIAS_RATE * error
        self._weights = [
            w + _RATE * error * x for w, x in zip(self._weights, features, strict=True)
        ]


class Odds:
    """For one way of sampling. Each method also has `node` learn from the token that follows it."""

    def __init__(self, drawn: bool) -> None:
        self._lookup, self._model = Logistic(_LOOKUP), Logistic(_DRAWN if drawn else _FAVOURITE)

    def of_match(self, node: Node, match: Match) -> float:
        features = (math.log(match.length), match.followed / match.seen, math.log(match.followed))
        node.learners.append(lambda token: self._lookup.learn(features, token == match.token))
        return self._lookup.chance(features)

    def of_guess(self, node: Node, guess: Guess, copied: dict[int, float]) -> dict[int, float]:
        """Weighs the model's guess together with lookup's token and its chance, if it has one."""
        evidence, first = sum(copied.values()), guess.token
        features = {
            token: (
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
