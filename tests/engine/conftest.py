from tests.drafts import pair  # noqa: F401
