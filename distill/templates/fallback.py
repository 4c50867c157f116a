"""Finds the chat format of a model whose GGUF has no template, as many of Ollama's have none."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distill.llamacpp import Model
from distill.util.progress import note_once

_ADD_ONE = "add one with gguf-new-metadata --chat-template"
_OLLAMA_TEMPLATE = "application/vnd.ollama.image.template"


@dataclass(frozen=True)
class ChatFormat:
    """In `turn`, ROLE and TEXT stand for the speaker and the words."""

    name: str
    tokens: tuple[str, ...]  # A model whose end token is the last of these is a chat model.
    turn: str
    answer: str = ""  # the assistant's turn, if it has another form
    opening: str = ""  # what asks for an answer, if that is not the start of its turn
    has_system: bool = True

    @property
    def source(self) -> str:
        answer = self.answer or self.turn.replace("ROLE", "assistant")
        system = _jinja(self.turn) if self.has_system else ""
        return (
            "{% for m in messages %}"
            f"{{% if m.role == 'assistant' %}}{_jinja(answer)}"
            f"{{% elif m.role == 'system' %}}{system}"
            f"{{% else %}}{_jinja(self.turn)}{{% endif %}}"
            "{% endfor %}{% if add_generation_prompt %}"
            f"{_jinja(self.opening or answer.partition('TEXT')[0])}{{% endif %}}"
        )


# The first that fits is taken.
FORMATS = (
    ChatFormat(
        "Phi-4",
        ("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
        "<|im_start|>ROLE<|im_sep|>TEXT<|im_end|>",
    ),
    ChatFormat("ChatML", ("<|im_start|>", "<|im_end|>"), "<|im_start|>ROLE\nTEXT<|im_end|>\n"),
    ChatFormat(
        "Llama 3",
        ("<|start_header_id|>", "<|eot_id|>"),
        "<|start_header_id|>ROLE<|end_header_id|>\n\nTEXT<|eot_id|>",
    ),
    ChatFormat(
        "Llama 4",
        ("<|header_start|>", "<|eot|>"),
        "<|header_start|>ROLE<|header_end|>\n\nTEXT<|eot|>",
    ),
    ChatFormat(
        "Gemma",
        ("<start_of_turn>", "<end_of_turn>"),
        "<start_of_turn>user\nTEXT<end_of_turn>\n",
        "<start_of_turn>model\nTEXT<end_of_turn>\n",
        has_system=False,
    ),
    ChatFormat(
        "Gemma 4",
        ("<|turn>", "<turn|>"),
        "<|turn>ROLE\nTEXT<turn|>\n",
        "<|turn>model\nTEXT<turn|>\n",
    ),
    ChatFormat(
        "gpt-oss",
        ("<|start|>", "<|channel|>", "<|return|>"),
        "<|start|>ROLE<|message|>TEXT<|end|>",
        "<|start|>assistant<|channel|>final<|message|>TEXT<|end|>",
        "<|start|>assistant",
    ),
    ChatFormat("Phi-3", ("<|user|>", "<|assistant|>", "<|end|>"), "<|ROLE|>\nTEXT<|end|>\n"),
    ChatFormat(
        "Granite",
        ("<|start_of_role|>", "<|end_of_role|>"),
        "<|start_of_role|>ROLE<|end_of_role|>TEXT<|end_of_text|>\n",
    ),
    ChatFormat("Mistral", ("[INST]", "[/INST]"), "[INST]TEXT[/INST]", "TEXT</s>", has_system=False),
)


def fallback_template(model: Model) -> str:
    """Gives no template for a base model, although its vocabulary often has a format's tokens."""
    vocabulary = set(model.file.get("tokenizer.ggml.tokens", ()))
    formats = [form for form in FORMATS if vocabulary.issuperset(form.tokens)]
    if not formats:
        return ""
    in_ollama = _ollama_template(model.file.parts[0])
    shown = [
        *(form for form in formats if all(token in in_ollama for token in form.tokens[:2])),
        *(form for form in formats if form.tokens[-1] == model.text([model.eos])),
        *(formats if _is_named_for_chat(model) else ()),
    ]
    if shown:
        note_once(
            f"{model.name} has no chat template, so it gets the {shown[0].name} format. "
            f"For another, {_ADD_ONE}."
        )
        return shown[0].source
    if model.file.tensors:  # A vocabulary alone lacks the model's name and place.
        note_once(
            f"{model.name} has no chat template, and ends its text as a base model does, so it "
            f"continues plain text. If it is a chat model, {_ADD_ONE}."
        )
    return ""


def _is_named_for_chat(model: Model) -> bool:
    names = " ".join(str(model.file.get(f"general.{key}", "")) for key in ("name", "finetune"))
    words = set(re.findall("[a-z]+", names.lower()))
    return bool(words & {"instruct", "chat", "it"}) and not words & {"base", "pt"}


def _ollama_template(blob: Path) -> str:
    """Gives the template that Ollama's manifests pair with a blob. It is in Go's notation."""
    blob = blob.resolve()
    if blob.parent.name != "blobs":
        return ""
    for manifest in sorted(blob.parent.parent.glob("manifests/*/*/*/*")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            layers = json.loads(manifest.read_bytes())["layers"]
            kinds = {layer["digest"].replace(":", "-"): layer["mediaType"] for layer in layers}
            for name, kind in kinds.items():
                if kind == _OLLAMA_TEMPLATE and blob.name in kinds:
                    return blob.with_name(name).read_text("utf-8")
    return ""


def _jinja(form: str) -> str:
    values = {"ROLE": "m.role", "TEXT": "m.content"}
    parts = (values.get(part, json.dumps(part)) for part in re.split("(ROLE|TEXT)", form))
    return f"{{{{ {' ~ '.join(parts)} }}}}"
