"""Turns a row, in any of the usual shapes, into the request that would ask for its answer."""

from typing import Any

from pydantic import ValidationError

from distill.data.reading.exports import exported_turns
from distill.data.reading.rows import CHAT_KEYS, ENVELOPES, HISTORY_KEYS, TEXT_KEYS, TOOL_KEYS
from distill.data.reading.turns import chat_tools, chat_turns, response_turns
from distill.data.reading.values import Unreadable, decoded, fields_of, is_objects, text_of
from distill.templates.messages import Conversation
from distill.templates.prompting import Turn
from distill.templates.template import SYSTEM

_ASKING = ("user", "tool")
_TEMPLATE_FIELDS = ("reasoning_effort", "enable_thinking", "chat_template_kwargs")


def completion_prompts(row: dict[str, Any]) -> list[str]:
    """Gives the texts of a request to `/v1/completions`, which no chat template would touch."""
    url = str(row.get("url", ""))
    if not url.endswith("/completions") or url.endswith("/chat/completions"):
        return []
    given = _request(row).get("prompt")
    texts = given if isinstance(given, list) else [given]
    return [text for text in texts if isinstance(text, str)]


def conversation(row: dict[str, Any]) -> Conversation | None:
    """It ends where the teacher is to answer. Gives None if there is no prompt in the row."""
    if str(row.get("url", "")).endswith(("/embeddings", "/moderations")):
        return None
    try:
        fields = _request(row)
        if not (turns := _until_the_answer(_turns(fields))):
            return None
        return Conversation.model_validate({"messages": turns} | _settings(fields, turns))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise Unreadable(f"{where} is {fault['input']!r:.80}: {fault['msg']}") from None
    except (LookupError, TypeError, AttributeError, StopIteration):
        return None


def _request(fields: dict[str, Any]) -> dict[str, Any]:
    """A log, a batch file or an export keeps it inside the row."""
    lists = (decoded(fields.get(key)) for key in (*CHAT_KEYS, "history") if key not in ENVELOPES)
    if fields.keys() & TEXT_KEYS or any(isinstance(value, list | dict) for value in lists):
        return fields
    inside = (decoded(fields.get(key)) for key in ENVELOPES)
    return next((_request(fields_of(value)) for value in inside if isinstance(value, dict)), fields)


def _turns(fields: dict[str, Any]) -> list[Turn]:
    if exported := exported_turns(fields):
        return chat_turns(exported)
    given = fields.get("messages") or fields.get("conversations") or fields.get("conversation")
    if isinstance(given := decoded(given), list):
        turns = chat_turns(given)
    elif isinstance(fields.get("turns"), list):
        turns = [{"role": "user", "content": text_of(fields["turns"][0])}]
    elif _is_for_responses(fields):
        if fields.get("previous_response_id") or fields.get("conversation"):
            raise Unreadable("its earlier turns are kept by the server that it went to")
        turns = response_turns(fields["input"], text_of(fields.get("instructions", "")))
    else:
        turns = _single(fields, next(key for key in TEXT_KEYS if key in fields))
        turns = chat_turns(_history(fields)) + turns
    system = text_of(fields.get("system") or fields.get("system_prompt") or "")
    if system.strip() and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _is_for_responses(fields: dict[str, Any]) -> bool:
    """In that protocol, `text` and `prompt` are objects that hold settings."""
    if any(isinstance(fields.get(key), str | list) for key in TEXT_KEYS):
        return False
    is_request = bool(fields.keys() & {"model", "instructions", "tools"})
    return is_objects(given := fields.get("input")) or (isinstance(given, str) and is_request)


def _single(fields: dict[str, Any], key: str) -> list[Turn]:
    if isinstance(fields[key], list):  # The prompt is itself a conversation.
        return chat_turns(fields[key])
    text = text_of(fields[key])
    for passage in (fields.get(name) for name in ("input", "context", "passage")):
        parts = passage if isinstance(passage, list) else [passage]
        passage = "\n\n".join(part for part in parts if isinstance(part, str))
        # A `prompt` or `text` has often been put together from the other columns.
        if passage and not (key in ("prompt", "text") and passage.strip() in text):
            text += "\n\n" + passage
    return [{"role": "assistant" if fields.get("role") == "assistant" else "user", "content": text}]


def _history(fields: dict[str, Any]) -> list[Turn]:
    """It is a list of messages, or of questions with their answers."""
    history = decoded(next((fields[key] for key in HISTORY_KEYS if key in fields), None))
    turns = []
    for entry in history if isinstance(history, list) else ():
        if isinstance(entry, dict) and fields_of(entry).keys() & {"role", "from"}:
            turns.append(entry)
            continue
        pair = _question_and_answer(fields_of(entry)) if isinstance(entry, dict) else entry
        if not isinstance(pair, list) or len(pair) != 2:
            raise Unreadable("its history has neither messages nor pairs of question and answer")
        said = zip(("user", "assistant"), pair, strict=True)
        turns += ({"role": role, "content": text} for role, text in said if text is not None)
    return turns


def _question_and_answer(fields: dict[str, Any]) -> list[Any]:
    questions = ("user", "human", "query", "input", *TEXT_KEYS)
    answers = ("assistant", "bot", "ai", "answer", "response", "output")
    return [fields[key] for key in (*questions, *answers) if key in fields]


def _until_the_answer(turns: list[Turn]) -> list[Turn]:
    """The teacher writes its own answer to the last question, or to the last result of a tool."""
    end = max((n + 1 for n, turn in enumerate(turns) if turn["role"] in _ASKING), default=0)
    while 0 < end < len(turns) and turns[end]["role"] in SYSTEM:
        end += 1
    return turns[:end]


def _settings(fields: dict[str, Any], turns: list[Turn]) -> dict[str, Any]:
    """Gives the tools, and what else a request says to its template."""
    given = (name for name in _TEMPLATE_FIELDS if fields.get(name, "") != "")
    settings = {name: decoded(fields[name]) for name in given}
    if isinstance(reasoning := fields.get("reasoning"), dict) and reasoning.get("effort"):
        settings["reasoning_effort"] = reasoning["effort"]
    is_off = fields.get("tool_choice", fields.get("function_call")) in ("none", {"type": "none"})
    # Hermes' data has its tools in the system turn too.
    is_listed = "conversations" in fields and "<tools>" in turns[0].get("content", "")
    if not (is_off or is_listed):
        settings["tools"] = chat_tools(next(filter(None, map(fields.get, TOOL_KEYS)), None))
    return settings
