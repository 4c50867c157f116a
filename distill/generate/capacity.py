"""The plan and the writers agree here on how much text is written at once."""

from typing import NamedTuple

from distill.families.shape import Shape

LONGEST = 8192  # tokens in a sample
SHORTEST = 256  # A conversation may always have so many tokens beyond what it starts with.
CONVERSATION = 768  # cells of the KV cache for each one that is under way; they share them
FEWEST_ON_GPU = 8  # conversations; a teacher gives up layers to make room for so many
MOST_ON_LLAMA_CPP = 128

_TYPICALLY_WRITTEN = 600  # tokens in a conversation that nothing cuts short
_FEWEST_CONVERSATIONS = 16
_MANY_TOPICS = 2000
_BRIEFEST = 128  # tokens in an answer
_MOST_ON_CPU = 48
_MOST_ON_GPU = 1024


class Batch(NamedTuple):
    at_once: int
    cells: int


def longest_conversation(tokens: int | None) -> int:
    """A small allowance of `tokens` is still spread over several."""
    return min(max(tokens // _FEWEST_CONVERSATIONS, SHORTEST), LONGEST) if tokens else LONGEST


def brief_answer(tokens: int) -> int:
    """Gives the length of answer that spreads so many `tokens` over many topics."""
    return max(tokens // _MANY_TOPICS, _BRIEFEST)


def typically_written(tokens: int | None, answer: int = LONGEST) -> int:
    return min(_TYPICALLY_WRITTEN, 3 * longest_conversation(tokens) // 4, 5 * answer // 4)


def needed(tokens: int) -> int:
    """Counts the conversations in which so many `tokens` are written."""
    return max(tokens // typically_written(tokens), 4)


def suits_torch(teacher: Shape, room: int) -> bool:
    """Says whether one GPU with this much memory may hold it for generating."""
    return 4 * teacher.parameters < 0.6 * room


def pipeline_bytes(teacher: Shape, workers: int) -> int:
    """Gives the most that a GPU holds: its layers in 16 bits, a table, and a layer being loaded."""
    layers = -(-teacher.layers // workers)
    return (2 * layers + 4) * teacher.block_parameters + 6 * teacher.vocab * teacher.hidden


def suits_pipeline(teacher: Shape, workers: int, room: int) -> bool:
    return workers > 1 and pipeline_bytes(teacher, workers) < 0.85 * room


def cache_bytes(shape: Shape, batch: Batch) -> int:
    """Gives the size of its keys, values and recurrent states."""
    cell = shape.layers * shape.kv_heads * shape.head_size
    return 4 * (batch.cells * cell + batch.at_once * shape.recurrent_state)


def sequences_at_once(teacher: Shape, memory: int, on_gpu: bool) -> int:
    """Allows enough to be bound by compute, if their KV cache fits in the `memory` that is free."""
    fitting = _room(teacher, memory, on_gpu) // cache_bytes(teacher, Batch(1, CONVERSATION))
    return min(max(fitting, 1), _MOST_ON_GPU if on_gpu else _MOST_ON_CPU)


def batch(
    teacher: Shape, memory: int, on_gpu: bool, tokens: int | None, most: int = _MOST_ON_GPU
) -> Batch:
    """Holds no more than so many `tokens` need, but the longest conversation if that fits."""
    at_once = min(sequences_at_once(teacher, memory, on_gpu), most)
    at_once = min(at_once, needed(tokens)) if tokens else at_once
    left = _room(teacher, memory, on_gpu) - cache_bytes(teacher, Batch(at_once, 0))
    fitting = left // max(cache_bytes(teacher, Batch(0, 1)), 1)
    return Batch(at_once, max(at_once * CONVERSATION, min(fitting, teacher.context, LONGEST)))


def _room(teacher: Shape, memory: int, on_gpu: bool) -> int:
    return memory * 3 // 4 if on_gpu else min(max(2 << 30, 4 * teacher.parameters), memory // 2)
