"""Whether stock llama-server speculates with a run's draft, and accepts as much as our decoder.

Usage: python -m benchmarks.stock_server RUN_FOLDER PROMPTS LLAMA_SERVER [LIMIT]
"""

import json
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import distill
from benchmarks.common import conclude
from distill.machine import cores
from distill.prompts import read_prompts

LENGTH = 3


@contextmanager
def serving(program: str, pasted: str) -> Iterator[str]:
    """Starts the command that a report gives, and yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {cores()} -c 4096 -np 1".split()
    url = f"http://127.0.0.1:{port}"
    command = [program, *shlex.split(pasted)[1:], *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):
                with suppress(OSError), urlopen(f"{url}/health"):
                    break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def main(run: Path, prompts: Path, program: str, limit: int) -> None:
    report = distill.evaluate(
        run / "target.gguf", [run / "draft.gguf"], prompts=prompts, limit=limit, draft_max=LENGTH
    )
    (ours,) = report["drafts"]
    drafted = accepted = 0
    with serving(program, ours["commands"]["llama-server"]) as url:
        for prompt in read_prompts(prompts)[:limit]:
            body = {
                "messages": prompt.messages,
                "temperature": 0,
                "max_tokens": report["max_tokens"],
            }
            request = Request(
                f"{url}/v1/chat/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            with urlopen(request) as reply:
                timings = json.load(reply)["timings"]
            drafted += timings.get("draft_n", 0)
            accepted += timings.get("draft_n_accepted", 0)
    theirs = accepted / max(drafted, 1)
    del ours["by_category"], ours["commands"]
    conclude(
        {
            "plain": report["plain"],
            "steal": report["machine"]["steal"],
            "ours": ours,
            "llama-server": {"drafted": drafted, "acceptance": theirs},
        },
        {
            "speculates": drafted > 0,
            "acceptance within 0.03": abs(theirs - ours["acceptance"]) <= 0.03,
        },
    )


if __name__ == "__main__":
    folder, file, server, *count = sys.argv[1:]
    main(Path(folder), Path(file), server, int(count[0]) if count else 26)
