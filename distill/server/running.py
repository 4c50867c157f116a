"""Runs HTTP on a thread of its own, and the engine on the thread that loaded the models."""

import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from distill.server.app import GRACE
from distill.server.worker import Worker


def run(
    app: ASGIApp,
    worker: Worker,
    listener: socket.socket,
    announce: Callable[[], None],
    finish: Callable[[], None],
) -> None:
    """Serves until SIGINT or SIGTERM, and calls `finish` before that signal takes effect."""
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=GRACE)
    )
    received: list[int] = []
    has_closed = threading.Event()

    def stop(number: int, _: object) -> None:
        received.append(number)
        worker.wake()

    def listen() -> None:
        try:
            server.run([listener])
        finally:
            has_closed.set()
            worker.wake()

    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.signal(n, stop) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    threading.Thread(target=listen, name="http", daemon=True).start()
    try:
        announce()
        worker.run(until=lambda: bool(received) or has_closed.is_set())
    finally:
        worker.refuse_all()
        server.should_exit = True
        worker.run(until=has_closed.is_set)
        finish()
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
