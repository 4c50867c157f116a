"""Each method is asked here which drafts it could make."""

from distill.methods import METHODS, heads
from distill.methods.method import Candidate
from distill.planner.config import AUTO, RunConfig
from distill.util.errors import DistillError


def candidates(config: RunConfig) -> tuple[list[Candidate], list[str]]:
    """Gives at least one, with notes for the plan, such as why a method was ruled out."""
    notes = []
    if config.teacher.opaque and not config.student:
        if not config.sibling or config.size or config.method != AUTO:
            raise DistillError(config.teacher.opaque)
        notes.append("The teacher can't be cut or read.")
    if named := METHODS.get(config.method):
        if not (obstacle := named.obstacle(config)):
            if named.name in heads() and not heads()[named.name].spec_type:
                notes.append(f"Stock llama.cpp can't load {named.title}: only our decoder can.")
            return named.candidates(config), notes
        if not named.automatic:  # Otherwise the choice goes on as it would for `auto`.
            raise DistillError(f"{obstacle}, which rules out {named.title}. Use another --method.")
    found = []
    for method in METHODS.values():
        offered = method.candidates(config) if method.automatic else []
        if offered and (obstacle := method.obstacle(config)):
            notes.append(f"{obstacle}, so {method.title} is ruled out.")
        else:
            found += offered
    if not found:
        raise DistillError(f"no method suits {config.teacher.name}. Give a --size or a --student.")
    return found, notes
