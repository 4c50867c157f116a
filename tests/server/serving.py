"""Starts `distill serve` on loopback, and gives an `openai` client of it."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from threading import Thread

import openai

KEY = "a key"


@contextmanager
def serving(*flags, log=None, stop=signal.SIGINT):
    """Whatever the server says once it is ready is added to `log`."""
    log = [] if log is None else log
    command = [sys.executable, "-m", "distill", "serve", "--port", "0", *map(str, flags)]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as server:
        reader = Thread(target=log.extend, args=(server.stderr,))
        try:
            said = (re.search(r"http://127\.0\.0\.1:\d+/v1", line) for line in server.stderr)
            url = next(filter(None, said))[0]
            reader.start()
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)
        finally:
            server.send_signal(stop)
            assert server.wait() == (130 if stop == signal.SIGINT else -stop)
            reader.join()
            assert "Traceback" not in "".join(log)
