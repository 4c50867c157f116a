"""Whether stock llama-server speculates with a run's draft, and accepts as much as our decoder.

Usage: python -m benchmarks.stock_server RUN_FOLDER PROMPTS LLAMA_SERVER [LIMIT]
"""

import shlex
import sys
from pathlib import Path

import distill
from benchmarks.common import conclude
from benchmarks.servers import ask, peer_flags, serving
from distill.data.prompts import read_prompts
from distill.util.files import read_json

LENGTH = 3


def main(run: Path, prompts: Path, program: str, limit: int) -> None:
    target = shlex.split(read_json(run / "report.json")["drafts"][0]["commands"]["llama-server"])[2]
    report = distill.evaluate(
        target, [run / "draft.gguf"], prompts=prompts, limit=limit, draft_max=LENGTH
    )
    (ours,) = report["drafts"]
    drafted = accepted = 0
    pasted = shlex.split(ours["commands"]["llama-server"])[1:]
    with serving([program, *pasted, *peer_flags(4096)]) as url:
        for prompt in read_prompts(prompts)[:limit]:
            timings = ask(url, prompt.messages, 0, report["max_tokens"]).timings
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
