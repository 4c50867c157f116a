"""Each method is asked here which drafts it could make."""

from distill.methods import METHODS
from distill.methods.method import Candidate
from distill.planner.config import RunConfig
from distill.util.errors import DistillError


def candidates(config: RunConfig) -> tuple[list[Candidate], list[str]]:
    """Gives at least one, with notes for the plan, such as why a method was ruled out."""
    notes = []
    if config.donors:
        notes.append("The teacher has no known sibling, so donors of other families are weighed.")
    if named := METHODS.get(config.method):
        if not (obstacle := named.obstacle(config)):
            return named.candidates(config), notes
        if not named.falls_back:
            raise DistillError(f"{obstacle}, which rules out {named.title}. Use another --method.")
    found = []
    for method in METHODS.values():
        offered = method.candidates(config)
        if offered and (obstacle := method.obstacle(config)):
            notes.append(f"{obstacle}, so {method.title} is ruled out.")
        else:
            found += offered
    if not found:
        raise DistillError(f"no method suits {config.teacher.name}. Give a --size or a --student.")
    return found, notes
