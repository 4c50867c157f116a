"""Starts `distill serve` on loopback, and gives an `openai` client of it."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import openai

KEY = "a key"


@contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "distill", "serve", "--port", "0", *map(str, flags)]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as server:
        try:
            said = (re.search(r"http://127\.0\.0\.1:\d+/v1", line) for line in server.stderr)
            url = next(filter(None, said))[0]
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)
        finally:
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.stderr.read() and server.wait() == 130
