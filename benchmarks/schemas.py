"""Holds answers to varied JSON schemas, and races them against stock llama-server at its best.

Usage: python -m benchmarks.schemas GGUF LLAMA_SERVER LEAST_RATIO [--help for the rest]

The schemas are drawn at random from model-written parts, and `jsonschema` judges the answers.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import jsonschema

from benchmarks.common import SIBLING, conclude
from benchmarks.race import TEMPERATURES, Asker, Track
from benchmarks.servers import Reply, ask
from distill.decode.grammars import Schema
from distill.export.cached import as_gguf
from distill.formats.rundir import run_draft
from distill.templates.template import Messages

MOST_TOKENS = 600  # More than any of the schemas needs.

_SUBJECTS = (
    "a harbour town", "a kitchen knife", "a chess opening", "a night train", "an apple tree",
    "a library card", "a mountain hut", "a brass band", "a weather balloon", "a street market",
)  # fmt: skip
_PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
}
_FIELDS: dict[str, Schema] = {
    "name": {"type": "string", "minLength": 2, "maxLength": 30},
    "summary": {"type": "string", "maxLength": 100},
    "age": {"type": "integer", "minimum": 1, "maximum": 20},
    "year": {"type": "integer", "exclusiveMinimum": 1800, "maximum": 2030, "multipleOf": 5},
    "change": {"type": "integer", "minimum": -40, "maximum": -3},
    "rating": {"enum": [1, 2.5, 4, None]},
    "size": {"enum": ["small", '5" wide', "très grand", "a\\b"]},
    "popular": {"type": "boolean"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "opened": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    "scores": {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 9},
        "minItems": 2,
        "maxItems": 4,
    },
    "owner": {"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}]},
    "kind": {"const": "entry"},
    "place": {"$ref": "#/$defs/place"},
}


def requests(seed: int) -> Iterator[tuple[Messages, Schema]]:
    rng = Random(seed)
    while True:
        names = rng.sample(list(_FIELDS), rng.randint(2, 6))
        schema = {
            "type": "object",
            "properties": {name: _FIELDS[name] for name in names},
            "required": names[: rng.randint(len(names) - 1, len(names))],
            "$defs": {"place": _PLACE},
        }
        text = f"Describe {rng.choice(_SUBJECTS)} in JSON, with the keys {', '.join(names)}."
        yield [{"role": "user", "content": text}], schema


def judged(text: str, schema: Schema) -> str:
    try:
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(text), schema, format_checker=checker)
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    return "valid"


@dataclass(frozen=True)
class SchemaTrack(Track):
    schemas: dict[str, Schema]  # by the prompt's text

    def asker(self, url: str) -> Asker:
        def with_schema(messages: Messages, *settings: Any, **fields: Any) -> Reply:
            schema = self.schemas.get(messages[0]["content"], {"type": "object"})
            form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            return ask(url, messages, *settings, response_format=form, **fields)

        return with_schema


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("llama_server")
    parser.add_argument("least", type=float)
    parser.add_argument("--draft", default=SIBLING, help="a model, or a run's folder")
    parser.add_argument("--answers", type=int, default=200, help="that are judged")
    parser.add_argument("--limit", type=int, default=16, help="prompts in the race")
    given = parser.parse_args()
    drawn = list(islice(requests(0), max(given.answers, given.limit)))
    draft, peers = (as_gguf(run_draft(given.draft, fastest=ours)) for ours in (True, False))
    prompts = [messages for messages, _ in drawn[: given.limit]]
    schemas = {messages[0]["content"]: schema for messages, schema in drawn}
    track = SchemaTrack(given.target, draft, peers, given.llama_server, prompts, 96, schemas)
    figures: dict[str, Any] = {}
    met = {}
    if given.answers:
        with track.ours(draft) as url:
            verdicts: Counter[str] = Counter()
            for number, (messages, _) in enumerate(drawn[: given.answers]):
                reply = track.asker(url)(messages, TEMPERATURES[number % 2], MOST_TOKENS, seed=-1)
                verdicts[judged(reply.text, schemas[messages[0]["content"]])] += 1
        figures["answers"] = verdicts
        met["all are valid"] = verdicts["valid"] == given.answers
    if given.limit:
        figures |= track.against(track.best_settings(1), [])
        for t in TEMPERATURES:
            met[f"{given.least}x at {t}"] = (
                figures[f"at {t}"]["over the peer"]["ratio"] >= given.least
            )
    conclude(figures, met)


if __name__ == "__main__":
    main()
