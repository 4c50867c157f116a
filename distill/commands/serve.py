import ipaddress
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import get_args

from distill.dropin.opening import open_llama
from distill.dropin.prefixes import Prefixes
from distill.export.tokenizer import vocabulary_of
from distill.formats.recording import Recording
from distill.llamacpp import place
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import short_name
from distill.templates.template import Template
from distill.util.errors import DistillError, require_extra
from distill.util.files import digest
from distill.util.locking import locked
from distill.util.progress import note
from distill.util.units import parse_bytes, show_bytes


def serve(
    target: str | Path,
    draft: str | Path | None = None,
    *,
    draft_max: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    context: int = 4096,
    seed: int | None = None,
    thinking: bool | None = None,
    history: int = 32768,
    record: str | Path | None = None,
    record_limit: str | int = "1GiB",
    cache_limit: str | int = "2GiB",
    reasoning_format: str = "none",
    chat_template_file: str | Path | None = None,
    cors_origins: Sequence[str] = (),
) -> None:
    """Answers OpenAI's completion, chat and Responses requests until interrupted.

    `draft` is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`,
    drafting follows the measured speed. `seed` is for requests that give none. N-grams are also
    looked for in the last `history` tokens of earlier answers. The folder `record` keeps the newest
    requests and their answers, for `run` to train on. Earlier conversations keep their KV caches in
    up to `cache_limit` of memory. With a `reasoning_format` of "deepseek", thinking comes in
    `reasoning_content`. Pages from `cors_origins` may call the server from a browser.
    """
    require_extra("serve", "distill serve")
    from distill.server import app
    from distill.server.answering import Answering
    from distill.server.recorder import Recorder
    from distill.server.requests import ReasoningFormat
    from distill.server.worker import Worker

    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    if api_key is not None and not api_key.strip():
        raise DistillError("the API key is empty. Give one, or leave --api-key out.")
    if reasoning_format not in (known := get_args(ReasoningFormat)):
        raise DistillError(
            f"--reasoning-format {reasoning_format} is unknown. Use {', '.join(known)}."
        )
    source = None if chat_template_file is None else _read_template(Path(chat_template_file))
    given = [cors_origins] if isinstance(cors_origins, str) else cors_origins
    origins = [origin.strip().rstrip("/") for group in given for origin in group.split(",")]
    cached_bytes = 0 if cache_limit in (0, "0") else parse_bytes(cache_limit)
    most_bytes = parse_bytes(record_limit)
    folder = None if record is None else Path(record).expanduser()
    with _listen(host, port) as listener, ExitStack() as stack:
        if folder:
            Recording.claim(folder)
            stack.enter_context(locked(folder, f"another server records to {folder}. Stop it."))
        # Loading can start OpenMP threads. Left beside the decoder's, they would slow every step.
        with ThreadPoolExecutor(1) as loader:
            settings = target, draft, draft_max, placement, context
            llama = loader.submit(open_llama, *settings, None, thinking, history).result()
        assert llama._lent
        template = Template(llama._lent.model, thinking, datetime.now, source)
        llama._prefixes = Prefixes(cached_bytes) if cached_bytes else None
        recorder = None
        if folder:
            path = Path(llama.model_path)
            identity = model_fingerprint(path), digest(vocabulary_of(path).tokens)
            recording = Recording.of(folder, short_name(target), *identity)
            recorder = stack.enter_context(closing(Recorder(recording, most_bytes)))
            note(f"Requests and answers are recorded in {folder}, up to {show_bytes(most_bytes)}.")
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note("Anyone who can reach this machine can use the model. --api-key prevents that.")
        answering = Answering(llama, template, short_name(target), seed, reasoning_format, recorder)
        with closing(Worker(llama)) as worker:
            shown = f"[{address}]" if ":" in address else address
            note(f"Serving {target} at http://{shown}:{port}/v1")
            app.run(answering, worker, api_key, origins, listener)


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
