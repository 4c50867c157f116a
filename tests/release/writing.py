"""Writes what a release stores. It uses only public names, so any release runs it.

Run it with that release on $PYTHONPATH, and never rewrite what an earlier one wrote.

Usage: python writing.py MODELS FOLDER

MODELS holds `teacher/`, `teacher.gguf`, `small.gguf` and `prompts.txt`, as every archive does.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import distill

COMMON = {"tokens": "1k", "prompts": "prompts.txt", "threads": 2}
_MEDUSA = {"teacher": "teacher.gguf", "method": "medusa"}
OPTIONS = {
    "prune": {"teacher": "teacher", "size": "60%"},
    "align": {"teacher": "teacher.gguf", "method": "align", "student": "small.gguf"},
    "eagle3": {"teacher": "teacher.gguf", "method": "eagle3", "quant": "Q8_0"},
    "medusa": _MEDUSA,
    "data": _MEDUSA | {"data": ["rows.jsonl"], "prompts": None},
    "recorded": _MEDUSA | {"data": ["recording"]},
}
# At "checkpoint" the run is interrupted in the middle of training.
STOPS = {
    "prune": ("checkpoint", "eval"),
    "data": ("checkpoint", "eval"),
    "recorded": ("generate",),
}
QUESTIONS = [f"Where is the parcel with number {number} now?" for number in range(12)]


def write_rows():
    rows = ({"instruction": text, "history": [["Hello", "Hello!"]]} for text in QUESTIONS)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_recording():
    command = [sys.executable, "-m", "distill", "serve", "--target", "teacher.gguf", "--port", "0"]
    with subprocess.Popen([*command, "--record", "recording"], stderr=subprocess.PIPE) as server:
        try:
            said = (re.search(rb"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            url = f"{next(filter(None, said))[0].decode()}/v1/chat/completions"
            for text in QUESTIONS:
                messages = [{"role": "user", "content": text}]
                body = json.dumps({"messages": messages, "max_tokens": 8, "temperature": 0})
                request = Request(url, body.encode(), {"Content-Type": "application/json"})
                build_opener(ProxyHandler({})).open(request).read()
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()


def write_runs():
    """Copies each run at each of its stops, into folders named like `prune-eval`."""
    checkpoints_left = 0

    def interrupt(event, arguments):
        nonlocal checkpoints_left
        if event == "os.rename" and str(arguments[1]).endswith("checkpoint.safetensors"):
            checkpoints_left -= 1
            if checkpoints_left == 0:
                raise KeyboardInterrupt

    sys.addaudithook(interrupt)
    for name, stops in STOPS.items():
        for stop in stops:
            checkpoints_left = 3 if stop == "checkpoint" else 0
            until = "train" if stop == "checkpoint" else stop
            with suppress(KeyboardInterrupt):
                distill.run(**COMMON | OPTIONS[name], out=name, until=until)
            shutil.copytree(name, f"{name}-{stop}")
        shutil.rmtree(name)


def _anonymous(entry):
    entry.uname, entry.gname, entry.mtime = "", "", 0
    return entry


def main(models, folder):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["DISTILL_CACHE"] = str(Path(scratch, "cache"))
        shutil.copytree(models, "runs")
        with chdir("runs"):
            write_rows()
            write_recording()
            write_runs()
        shutil.move("runs/recording", folder / "recording")
        with tarfile.open(folder / "runs.tar.xz", "w:xz", preset=9) as archive:
            archive.add("runs", ".", filter=_anonymous)


if __name__ == "__main__":
    main(*(Path(word).absolute() for word in sys.argv[1:]))
