"""The plan and the writers agree here on how much text is written at once."""

from distill.families.shape import Shape

# Where the teacher prompts itself, it writes so many of a conversation's tokens.
CONVERSATION = 352
TYPICALLY_WRITTEN = 280
FEWEST_ON_GPU = 16  # conversations; a teacher gives up layers to make room for so many


def suits_torch(teacher: Shape, room: int) -> bool:
    """Says whether one device with this much memory may hold it for generating."""
    return 4 * teacher.parameters < 0.6 * room


def sequence_bytes(shape: Shape, length: int) -> int:
    """Gives the size of one sequence's keys, values and recurrent state."""
    return 4 * (length * shape.layers * shape.kv_heads * shape.head_size + shape.recurrent_state)


def sequences_at_once(teacher: Shape, length: int, memory: int, on_gpu: bool) -> int:
    """Allows enough to be bound by compute, if their KV cache fits in the `memory` that is free."""
    room = memory * 3 // 4 if on_gpu else min(max(2 << 30, 4 * teacher.parameters), memory // 2)
    return min(max(room // sequence_bytes(teacher, length), 1), 256 if on_gpu else 120)
