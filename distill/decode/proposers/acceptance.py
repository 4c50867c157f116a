"""Learns the chance that a guess is accepted, from every token that the target chooses."""

import math
from collections.abc import Sequence
from operator import mul

from distill.decode.drafters.lookup import Match
from distill.decode.sampling import Guess
from distill.decode.tree import Node

# Where learning starts: fits to SmolLM2-135M drafting for the 1.7B on benchmarks/tuning.jsonl.
_LOOKUP = (-2.7, 1.0, 1.9, 0.35)
_PREDICTED = (-2.7, 1.3, 1.9, 0)  # A long run is surer than an n-gram can be.
# Each has one row for lookup's token, and one for the model's others.
_FAVOURITE = (0.35, 1.3, 0.15, 0.1, 0.3), (0.1, 1.15, 0.15, 0.35, 0.3)
_DRAWN = (-0.85, 0.9, 1.15, 0.15, 0.3), (-1.05, 0.7, 1.75, 0.2, 0.3)

_TRUST = 20.0  # A weight starts with this precision.
_MOST_TRUST = 300.0  # Its precision grows no further, so that it goes on learning.
_UNRANKED = 0.02  # the confidence of a token that the model did not name


class Logistic:
    """Fits a regression online by Newton steps, which soon correct an overconfident draft."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = list(weights)
        self._trust = [_TRUST] * len(weights)

    def chance(self, features: Sequence[float]) -> float:
        score = sum(map(mul, self._weights, features))
        return 1 / (1 + math.exp(-min(max(score, -20), 20)))

    def learn(self, features: Sequence[float], hit: bool) -> None:
        chance = self.chance(features)
        curvature = chance * (1 - chance)
        error = hit - chance
        for i, x in enumerate(features):
            if x:
                self._trust[i] = min(self._trust[i] + curvature * x * x, _MOST_TRUST)
                self._weights[i] += error * x / self._trust[i]


class AcceptanceModel:
    """Serves one way of sampling. Each method also learns from the token that follows `node`."""

    def __init__(self, drawn: bool) -> None:
        self._copies = {source: Logistic(_LOOKUP) for source in ("context", "history")}
        self._copies["prediction"] = Logistic(_PREDICTED)
        self._reviewed, self._model = map(Logistic, _DRAWN if drawn else _FAVOURITE)

    def of_match(self, node: Node, match: Match) -> float:
        features = (
            1,
            math.log(match.length),
            match.followed / match.seen,
            math.log(match.followed),
        )
        return _chance(self._copies[match.source], features, node, match.token)

    def of_guess(self, node: Node, guess: Guess, copied: dict[int, float]) -> dict[int, float]:
        """Weighs the model's guess together with lookup's token and its chance, if it has one.

        Lookup's token has a regression of its own, which soon learns to ignore a weak model.
        """
        evidence = sum(copied.values())
        chances = {}
        for token, confidence in (dict.fromkeys(copied, _UNRANKED) | guess.confidence).items():
            view = 1, _log_odds(confidence), token == guess.token
            # A confidence head corrects what the token's own share says.
            doubt = guess.log_odds - view[1] if view[2] and guess.log_odds is not None else 0
            if token in copied:
                features = *view, _log_odds(evidence), doubt
                chances[token] = _chance(self._reviewed, features, node, token)
            else:
                chances[token] = _chance(self._model, (*view, evidence, doubt), node, token)
        total = max(sum(chances.values()), 1)
        return {token: chance / total for token, chance in chances.items()}


def _chance(regression: Logistic, features: Sequence[float], node: Node, token: int) -> float:
    node.observers.append(lambda chosen: regression.learn(features, chosen == token))
    return regression.chance(features)


def _log_odds(chance: float) -> float:
    return min(math.log(max(chance, 0.007) / (1.001 - chance)), 5)
