import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from distill.dropin.opening import open_llama
from distill.export.tokenizer import vocabulary_of
from distill.formats.recording import Recording
from distill.llamacpp import place
from distill.models.locating import short_name
from distill.models.weights import model_fingerprint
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
) -> None:
    """Answers OpenAI's completion and chat requests until interrupted.

    `draft` is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`,
    drafting follows the measured speed. `seed` is for requests that give none. N-grams are also
    looked for in the last `history` tokens of earlier answers. The folder `record` keeps the newest
    requests and their answers, for `run` to train on.
    """
    require_extra("serve", "distill serve")
    from distill.server import app
    from distill.server.recorder import Recorder
    from distill.server.worker import Worker

    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    if api_key is not None and not api_key.strip():
        raise DistillError("the API key is empty. Give one, or leave --api-key out.")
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
        with closing(Worker(llama, short_name(target), seed, recorder)) as worker:
            shown = f"[{address}]" if ":" in address else address
            note(f"Serving {target} at http://{shown}:{port}/v1")
            app.run(worker, api_key, listener)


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
