"""Races a run's draft in our decoder against stock llama-server at its best.

To tell the draft's gain from the decoder's, our draft also runs in llama-server, and the
off-the-shelf one in our decoder.

Usage: python -m benchmarks.drafts RUN PROMPTS LLAMA_SERVER LEAST_RATIO [--help for the rest]
"""

import argparse
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.common import SIBLING, conclude
from benchmarks.race import TEMPERATURES, Track, ratio, speed
from benchmarks.servers import ask
from distill.data.prompts import read_prompts
from distill.methods.files import as_gguf
from distill.util.files import read_json

OURS = "our draft, our decoder"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("run", Path), ("prompts", Path), ("llama_server", str), ("least", float)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--limit", type=int, default=26)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--finalists", type=int, default=2, help="of the peer's settings")
    given = parser.parse_args()
    prompts = [prompt.messages for prompt in read_prompts(given.prompts)[: given.limit]]
    report, stock = read_json(given.run / "report.json"), as_gguf(SIBLING)
    pasted = shlex.split(report["drafts"][0]["commands"]["llama-server"])
    track = Track(Path(pasted[2]), stock, given.llama_server, prompts, given.max_tokens)
    peers = track.best_settings(given.finalists)
    flash_attention = next(iter(peers.values()))[-2:]
    with ExitStack() as servers:
        askers = {name: track.peer(servers, flags) for name, flags in peers.items()}
        askers["our draft, llama-server"] = track.peer(servers, [*pasted[3:], *flash_attention])
        for name, draft in (("stock draft, our decoder", stock), (OURS, given.run / "draft.gguf")):
            url = servers.enter_context(track.ours(draft))
            askers[name] = partial(ask, url)
        results, figures = track.race(askers, prompts)
    for temperature in TEMPERATURES:
        peer = max(peers, key=lambda name: speed(*results[name, temperature]))
        figures[f"at {temperature}"] = {"peer": peer} | {
            name: ratio(results[name, temperature], results[peer, temperature], whole=False)
            for name in askers
            if name not in peers
        }
    whole = results[OURS, 0], results[figures["at 0.0"]["peer"], 0]
    predicted, measured = report["run"]["plan"]["speedup"], report["drafts"][0]["speedup"]
    conclude(
        figures
        | {"whole greedy requests": ratio(*whole, whole=True)}
        | {"ceiling": report["machine"]["ceiling"], "predicted": predicted, "measured": measured},
        {
            f"{given.least}x the peer": figures["at 0.0"][OURS]["ratio"] >= given.least,
            "predicted within 15%": abs(predicted / measured - 1) <= 0.15,
        },
    )


if __name__ == "__main__":
    main()
