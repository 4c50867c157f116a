import signal
from threading import Event, Timer, get_ident
from types import SimpleNamespace

from distill.server.worker import Worker


def test_an_idle_worker_hears_a_signal_that_another_thread_received():
    worker, heard, gave_up = Worker(SimpleNamespace(is_idle=True), None), Event(), Event()
    usual = signal.signal(signal.SIGTERM, lambda *_: (heard.set(), worker.wake()))
    rescue = Timer(30, lambda: (gave_up.set(), worker.wake()))
    rescue.start()
    Timer(0.2, lambda: signal.pthread_kill(get_ident(), signal.SIGTERM)).start()
    worker.run(until=heard.is_set)
    rescue.cancel()
    signal.signal(signal.SIGTERM, usual)
    assert not gave_up.is_set()
