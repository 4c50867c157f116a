"""Names a teacher's server. The plan reads this without the libraries that would call one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    url: str
    teacher: str  # as the user named it
    model: str | None = None  # the server's own name for it
