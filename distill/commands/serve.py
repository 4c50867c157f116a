import ipaddress
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import get_args

from distill.commands.opening import EngineConfig, open_engine
from distill.decode.proposers import require_length
from distill.formats.recording import Recording
from distill.llamacpp import place
from distill.models.locating import short_name
from distill.templates.template import Template
from distill.util.errors import DistillError, require_extra
from distill.util.locking import locked
from distill.util.progress import note
from distill.util.units import parse_bytes, show_bytes

_KEYS = "DISTILL_API_KEY"


def serve(
    target: str | Path,
    draft: str | Path | None = None,
    *,
    draft_max: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | Sequence[str] | None = None,
    public: bool = False,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    context: int | None = None,
    parallel: int = 4,
    seed: int | None = None,
    thinking: bool | None = None,
    history: int = 0,
    record: str | Path | None = None,
    record_limit: str | int | None = None,
    cache_limit: str | int = "2GiB",
    reasoning_format: str = "deepseek",
    chat_template_file: str | Path | None = None,
    cors_origins: Sequence[str] = (),
    confirm: Callable[[str], bool] | None = None,
) -> None:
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

    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    keys = _keys(api_key)
    require_length(draft_max)
    if reasoning_format not in (known := get_args(ReasoningFormat)):
        raise DistillError(
            f"--reasoning-format {reasoning_format} is unknown. Use {', '.join(known)}."
        )
    source = None if chat_template_file is None else _read_template(Path(chat_template_file))
    given = [cors_origins] if isinstance(cors_origins, str) else cors_origins
    origins = [origin.strip().rstrip("/") for group in given for origin in group.split(",")]
    cached_bytes = 0 if cache_limit in (0, "0") else parse_bytes(cache_limit)
    config = EngineConfig(context, parallel, history, cached_bytes)
    limit = None if record_limit is None else parse_bytes(record_limit)
    folder = None if record is None else Path(record).expanduser()
    with _listen(host, port) as listener, ExitStack() as stack:
        address, port = listener.getsockname()[:2]
        if not (keys or public or ipaddress.ip_address(address).is_loopback):
            raise DistillError(
                f"anyone who can reach this machine could use the model at {host}. "
                "Give an --api-key, or --public if that is meant."
            )
        if folder:
            Recording.claim(folder)
            stack.enter_context(locked(folder, f"another server records to {folder}. Stop it."))
            limit = agreed_limit(folder, limit, confirm)
        engine = open_engine(target, draft, placement, thinking, config)
        model, size = engine.context.model, engine.context.size
        template = Template(model, thinking, datetime.now, source)
        recorder = None
        if folder and limit:
            recording = open_recording(folder, model.file.parts[0], short_name(target), limit)
            recorder = stack.enter_context(closing(Recorder(recording)))
            note(f"Requests and answers are recorded in {folder}, up to {show_bytes(limit)}.")
        defaults = Defaults(seed, draft_max, reasoning_format, records=bool(recorder))
        answering = Answering(template, short_name(target), size, defaults)
        worker = Worker(engine, recorder)
        app = make_app(answering, worker, Access(keys, origins, public))
        shown = f"[{address}]" if ":" in address else address
        note(f"Up to {parallel} requests at once share a context of {size} tokens.")
        ready = f"Serving {target} at http://{shown}:{port}/v1"
        running.run(app, worker, listener, partial(note, ready), stack.close)


def _keys(given: str | Sequence[str] | None) -> list[str]:
    keys = [given] if isinstance(given, str) else list(given or ())
    if not keys and _KEYS in os.environ:
        keys = os.environ[_KEYS].strip().split("\n")
    keys = [key.strip() for key in keys]
    if not all(keys):
        raise DistillError(f"an API key is empty. Give one, or leave --api-key and ${_KEYS} out.")
    return keys


def _read_template(path: Path) -> str:
    try:
        source = path.expanduser().read_text("utf-8-sig")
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
