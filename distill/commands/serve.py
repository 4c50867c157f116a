import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from distill.dropin.opening import open_llama
from distill.llamacpp import place
from distill.models.locating import short_name
from distill.util.errors import DistillError, require_extra
from distill.util.progress import note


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
    context: int = 4096,
    seed: int | None = None,
    thinking: bool | None = None,
) -> None:
    """Answers OpenAI's completion and chat requests until interrupted.

    `draft` is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`,
    drafting follows the measured speed. `seed` is for requests that give none.
    """
    require_extra("serve", "distill serve")
    from distill.server import app
    from distill.server.worker import Worker

    placement = place(device, threads, gpu_layers, draft_gpu_layers)
    if api_key is not None and not api_key.strip():
        raise DistillError("the API key is empty. Give one, or leave --api-key out.")
    with _listen(host, port) as listener:
        # Loading can start OpenMP threads. Left beside the decoder's, they would slow every step.
        with ThreadPoolExecutor(1) as loader:
            settings = target, draft, draft_max, placement, context
            llama = loader.submit(open_llama, *settings, thinking=thinking).result()
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note("Anyone who can reach this machine can use the model. --api-key prevents that.")
        with closing(Worker(llama, short_name(target), seed)) as worker:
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
