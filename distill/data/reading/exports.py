"""Finds the conversation in a chat that Open WebUI, ChatGPT or Claude exported.

An edited question or a regenerated answer starts a branch. The one that was left open is taken.
"""

import re
from typing import Any

from distill.data.reading.values import fields_of, text_of
from distill.templates.prompting import Turn

_DETAILS = re.compile(r'<details type="(?:reasoning|tool_calls)".*?(?:</details>\s*|$)', re.DOTALL)


def exported_turns(chat: dict[str, Any]) -> list[Turn]:
    """Gives no turns for a row of any other kind."""
    if isinstance(chat.get("mapping"), dict):
        return _joined(_chatgpt(chat))
    if isinstance(chat.get("chat_messages"), list):
        return _joined(_claude(chat))
    if isinstance(history := chat.get("history"), dict) and history.get("messages"):
        return _joined(_open_webui(chat))
    return []


def _chatgpt(chat: dict[str, Any]) -> list[tuple[str, str]]:
    """Its own tools, and its calls of them, are left out: the export does not define them."""
    said = []
    for node in _branch(chat["mapping"], chat.get("current_node"), "parent"):
        if message := fields_of(node).get("message"):
            role = message["author"]["role"]
            if role != "tool" and (message.get("recipient") or "all") == "all":
                said.append((role, text_of(message["content"].get("parts") or [])))
    return said


def _claude(chat: dict[str, Any]) -> list[tuple[str, str]]:
    messages = chat["chat_messages"]
    if any(message.get("parent_message_uuid") for message in messages):
        nodes = {message["uuid"]: message for message in messages}
        messages = _branch(nodes, chat.get("current_leaf_message_uuid"), "parent_message_uuid")
    said = []
    for message in map(fields_of, messages):
        attached = [file.get("extracted_content") for file in message.get("attachments", ())]
        blocks = [block for block in message.get("content", ()) if block["type"] == "text"]
        text = text_of(blocks) or message.get("text", "")
        said.append((message["sender"], "\n\n".join(filter(None, [*attached, text]))))
    return said


def _open_webui(chat: dict[str, Any]) -> list[tuple[str, str]]:
    history = chat["history"]
    said = [("system", chat.get("params", {}).get("system") or chat.get("system", ""))]
    for message in _branch(history["messages"], history.get("currentId"), "parentId"):
        text = text_of(message)
        is_answer = message["role"] == "assistant"
        said.append((message["role"], _DETAILS.sub("", text) if is_answer else text))
    return said


def _branch(nodes: dict[str, Any], leaf: str | None, parent: str) -> list[Any]:
    """Gives the nodes from the root to `leaf`, or else to the last one."""
    left = dict(nodes)
    name = leaf if leaf in left else next(reversed(left))
    branch = []
    while name in left:
        branch.append(node := left.pop(name))
        name = node.get(parent)
    return branch[::-1]


def _joined(said: list[tuple[str, str]]) -> list[Turn]:
    """An answer that paused for a tool comes in parts."""
    turns: list[Turn] = []
    for role, text in said:
        if text.strip() and turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + text
        elif text.strip():
            turns.append({"role": role, "content": text})
    return turns
