from distill.decode.timing import ROOM, time_steps
from distill.llamacpp import Model, open_slot


def test_batches_of_one_size_are_timed_on_varied_tokens(gguf_of, monkeypatch):
    """Two tokens that happen to share their experts would make every pair look cheap."""
    context = open_slot(Model(gguf_of()), 64 + ROOM, 1)
    context.feed(text := list(range(10, 74)), 0)
    feed, batches = context.feed, []
    monkeypatch.setattr(context, "feed", lambda *a: batches.append(tuple(a[0])) or feed(*a))
    time_steps(context)
    assert len({batch for batch in batches if len(batch) == 2}) >= 3
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert context.tokens == text
