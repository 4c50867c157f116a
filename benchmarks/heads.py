"""Holds runs' heads to SmolLM2-135M at its best quantisation, and to their own held-out text.

All race in one `distill eval`. With --long, each head also reads those prompts late in a long
conversation. With --llama-server, each drafts a fixed length there and in our own server.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import distill
from benchmarks.common import SIBLING, conclude
from benchmarks.race import OURS, PLAIN, TEMPERATURES, Results, Track, lap, ratio
from benchmarks.servers import Reply
from benchmarks.stock_draft import best_stock, stock_files
from distill.data.prompts import read_prompts
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting, drafters_for
from distill.engine.drafts import load
from distill.eval.race import agreement, answer
from distill.formats.rundir import run_draft, stored_run
from distill.llamacpp import open_slot, place
from distill.methods import head_of
from distill.templates.template import Messages, Template
from distill.util.progress import note
from distill.util.tokens import shared_prefix

ANSWER = 96  # tokens
LENGTH = 2  # of a draft in llama-server
MOST_GAP = 0.06  # between agreement on its own text and on the prompts
MOST_LOST = 0.02  # of acceptance in llama-server, and of agreement in a long context


def in_our_decoder(given: argparse.Namespace) -> dict[str, Any]:
    evaluate = partial(distill.evaluate, given.target, prompts=given.prompts)
    stock = stock_files(given.stock)
    heats, best = best_stock(evaluate, stock)
    figures: dict[str, Any] = {"heats": heats, "stock": best}
    kept = "agreement", "cost", "tokens_per_step", "speedup", "speedup_ci95", "identical"
    for temperature in TEMPERATURES:
        drafts = [*given.runs, stock[best], "lookup"]
        report = evaluate(drafts, limit=given.limit, temperature=temperature)
        *ours, theirs, _ = report["drafts"]
        figures[f"at {temperature}"] = {
            "plain": report["plain"]["tokens_per_second"],
            "drafts": {row["name"]: {key: row[key] for key in kept} for row in report["drafts"]},
            "ratio": max(row["speedup"] for row in ours) / theirs["speedup"],
            "ci95": report["leads"].get(theirs["name"]),  # None if the stock draft is the fastest.
            "steal": report["machine"]["steal"],
        }
    greedy = figures[f"at {TEMPERATURES[0]}"]["drafts"].values()
    figures["held-out less real"] = {
        str(run): held_out(run) - row["agreement"]
        for run, row in zip(given.runs, greedy, strict=False)
    }
    return figures


def held_out(run: Path) -> float:
    state = stored_run(run)
    assert state and state.stages.train
    return state.stages.train.agreement


def in_a_long_context(given: argparse.Namespace, chats: list[Messages]) -> dict[str, Any]:
    """The shorter prompts are asked alone, and after the longer ones and their answers.

    Both are scored on the answers that they get alone, since a small model repeats earlier ones.
    """
    placement = place()
    model = placement.load(given.target, given.long)
    template = Template(model)
    target = open_slot(model, given.long, placement.threads, shows_layers=True)
    heads = (load(Path(run_draft(run)), placement.draft_gpu_layers) for run in given.runs)
    drafters = [drafters_for(head, [target], placement.threads)[0] for head in heads]
    by_length = sorted(chats, key=lambda chat: len(template.encode(chat)))
    asked = by_length[: (len(chats) + 1) // 2]

    def written(chat: Messages) -> list[int]:
        return answer(target, template.encode(chat), ANSWER, Sampler(0, 0), Drafting()).tokens

    earlier: Messages = []
    for chat in reversed(by_length[len(asked) :]):
        reply = model.text([token for token in written(chat) if token not in model.end_tokens])
        more = [*earlier, *chat, {"role": "assistant", "content": reply}]
        if len(template.encode([*more, *asked[-1]])) + ANSWER <= target.size:
            earlier = more
    answers = list(map(written, asked))

    def agreed(before: Messages) -> list[float]:
        found = []
        for chat, tokens in zip(asked, answers, strict=True):
            prompt = template.encode([*before, *chat])
            target.rewind(shared_prefix([target.tokens, prompt]))
            target.feed(prompt[len(target.tokens) :], 0)
            found.append(agreement(target, drafters, prompt, tokens, 0))
        return np.hstack(found).mean(1).tolist()

    rows = zip(given.runs, agreed([]), agreed(earlier), strict=True)
    heads_agreement = {str(run): {"short": short, "long": long} for run, short, long in rows}
    return {"tokens": len(template.encode([*earlier, *asked[0]])), "heads": heads_agreement}


def in_llama_server(given: argparse.Namespace, chats: list[Messages]) -> dict[str, Any]:
    figures = {}
    for run in given.runs:
        draft = Path(run_draft(run))
        kind = head_of(draft)
        assert kind
        track = Track(given.target, draft, draft, given.llama_server, chats, ANSWER)
        flags = ["-md", draft, "--spec-type", kind.spec_type, "--spec-draft-n-max", LENGTH]
        results: Results = defaultdict(list)
        with ExitStack() as servers:
            url = servers.enter_context(track.ours(draft))
            askers = {
                OURS: partial(track.asker(url), draft_max=LENGTH),
                "stock": track.peer(servers, [*flags, "--spec-draft-p-min", 0]),
                PLAIN: track.peer(servers, []),
            }
            for chat in chats:
                lap(askers, chat, 0, ANSWER, results)
        figures[str(run)] = {name: acceptance(results[name, 0]) for name in (OURS, "stock")} | {
            "over no draft": ratio(results["stock", 0], results[PLAIN, 0], whole=False)
        }
    return figures


def acceptance(replies: list[Reply]) -> float:
    accepted, drafted = (
        sum(reply.timings.get(key, 0) for reply in replies)
        for key in ("draft_n_accepted", "draft_n")
    )
    return accepted / drafted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"prompts": Path, "target": Path, "least": float}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--stock", default=SIBLING)
    parser.add_argument("--limit", type=int, default=65)
    parser.add_argument("--long", type=int, metavar="TOKENS")
    parser.add_argument("--llama-server")
    given = parser.parse_args()
    chats = [prompt.messages for prompt in read_prompts(given.prompts)[: given.limit]]
    figures = in_our_decoder(given)
    note(str(figures))
    met = {
        f"{given.least}x at {t}": figures[f"at {t}"]["ratio"] >= given.least for t in TEMPERATURES
    }
    met["agrees as on its own text"] = max(figures["held-out less real"].values()) <= MOST_GAP
    if given.long:
        figures["in a long context"] = found = in_a_long_context(given, chats)
        lost = (row["short"] - row["long"] for row in found["heads"].values())
        met["agrees in a long context"] = max(lost) <= MOST_LOST
    if given.llama_server:
        figures["in llama-server"] = found = in_llama_server(given, chats[:13])
        lost = (abs(row[OURS] - row["stock"]) for row in found.values())
        met["llama-server accepts as we do"] = max(lost) <= MOST_LOST
    conclude(figures, met)


if __name__ == "__main__":
    main()
