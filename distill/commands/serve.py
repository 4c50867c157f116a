import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import get_args

from distill.commands.opening import EngineConfig, open_engine
from distill.decode.proposers import require_length
from distill.formats.recording import Recording
from distill.models.locating import short_name
from distill.options import ServeOptions, command, listed
from distill.templates.template import Template
from distill.util.errors import DistillError, require_extra
from distill.util.locking import locked
from distill.util.progress import note
from distill.util.units import parse_bytes, show_bytes

_KEYS = "DISTILL_API_KEY"


@command(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Answers OpenAI's completion, chat and Responses requests until interrupted.

    `draft` is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`,
    drafting follows the measured speed. `seed` is for requests that give none. Each `api_key` has
    caches of its own; with none, only a `public` server listens beyond loopback. N-grams are also
    looked for in the last `history` tokens of earlier answers. The folder `record` keeps the newest
    requests and their answers, for `run` to train on; `confirm` is asked before a lower
    `record_limit` deletes any. Earlier conversations keep their KV caches in up to `cache_limit` of
    memory. Pages from `cors_origins` may call the server from a browser. Up to `parallel` requests
    share the `context`, which by default is the model's own, or as much as fits.
    """
    require_extra("serve", "distill serve")
    from distill.server import running
    from distill.server.answering import Answering, Defaults
    from distill.server.app import make_app
    from distill.server.guard import Access
    from distill.server.recorder import Recorder
    from distill.server.recording import agreed_limit, open_recording
    from distill.server.requests import ReasoningFormat
    from distill.server.worker import Worker

    placement = options.place()
    keys = _keys(options.api_key)
    require_length(options.draft_max)
    if options.reasoning_format not in (known := get_args(ReasoningFormat)):
        raise DistillError(
            f"--reasoning-format {options.reasoning_format} is unknown. Use {', '.join(known)}."
        )
    source = _read_template(options.chat_template_file)
    groups = listed(options.cors_origins)
    origins = [origin.strip().rstrip("/") for group in groups for origin in group.split(",")]
    cached_bytes = 0 if options.cache_limit in (0, "0") else parse_bytes(options.cache_limit)
    config = EngineConfig(options.context, options.parallel, options.history, cached_bytes)
    limit = None if options.record_limit is None else parse_bytes(options.record_limit)
    folder = None if options.record is None else Path(options.record).expanduser()
    with _listen(options.host, options.port) as listener, ExitStack() as stack:
        address, port = listener.getsockname()[:2]
        if not (keys or options.public or ipaddress.ip_address(address).is_loopback):
            raise DistillError(
                f"anyone who can reach this machine could use the model at {options.host}. "
                "Give an --api-key, or --public if that is meant."
            )
        if folder:
            Recording.claim(folder)
            stack.enter_context(locked(folder, f"another server records to {folder}. Stop it."))
            limit = agreed_limit(folder, limit, options.confirm)
        engine = open_engine(options.target, options.draft, placement, options.thinking, config)
        model, size = engine.context.model, engine.context.size
        template = Template(model, options.thinking, datetime.now, source)
        recorder = None
        if folder and limit:
            recording = open_recording(
                folder, model.file.parts[0], short_name(options.target), limit
            )
            recorder = stack.enter_context(closing(Recorder(recording)))
            note(f"Requests and answers are recorded in {folder}, up to {show_bytes(limit)}.")
        defaults = Defaults(
            options.seed, options.draft_max, options.reasoning_format, records=bool(recorder)
        )
        answering = Answering(template, options.alias or short_name(options.target), size, defaults)
        worker = Worker(engine, recorder)
        app = make_app(answering, worker, Access(keys, origins, options.public))
        shown = f"[{address}]" if ":" in address else address
        note(f"Up to {options.parallel} requests at once share a context of {size} tokens.")
        note(f"The draft is {engine.drafting.name}.")
        ready = f"Serving {options.target} at http://{shown}:{port}/v1"
        running.run(app, worker, listener, partial(note, ready), stack.close)


def _keys(given: str | Sequence[str] | None) -> list[str]:
    keys = listed(given)
    if not keys and _KEYS in os.environ:
        keys = os.environ[_KEYS].strip().split("\n")
    keys = [key.strip() for key in keys]
    if not all(keys):
        raise DistillError(f"an API key is empty. Give one, or leave --api-key and ${_KEYS} out.")
    return keys


def _read_template(path: str | Path | None) -> str | None:
    if path is None:
        return None
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DistillError(f"can't read {path}: {error}. Give a Jinja file in UTF-8.") from None
    if "messages" not in source:
        raise DistillError(f"{path} never reads `messages`. Give a chat template in Jinja.")
    return source


def _listen(host: str, port: int) -> socket.socket:
    """Takes the port before the models load, which can take minutes."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise DistillError(
            f"can't listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens are small packets
    return listener
