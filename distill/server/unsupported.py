"""These fields of other servers would change an answer, so they are refused instead of ignored."""

from collections.abc import Container
from typing import Any

from distill.util.errors import BadValue

# Each may still have the values that do nothing, since some clients always send those.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    # OpenAI
    "suffix": ("",),
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
    "truncation": ("disabled",),
    "max_tool_calls": (),
    # llama-server
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (0, -1),
    "dynatemp_range": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "n_probs": (0,),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
    "post_sampling_probs": (False,),
    "grammar_lazy": (False,),
    "reasoning_budget_tokens": (-1,),
    "thinking_budget_tokens": (-1,),
    "lora": ([],),
    # vLLM and SGLang
    "chat_template": (),
    "documents": ([],),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(["structured_outputs", "regex", "ebnf"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
}
_MEDIA = {
    **dict.fromkeys(["image_url", "input_image", "image", "computer_screenshot"], "a picture"),
    **dict.fromkeys(["input_audio", "audio_url"], "a sound"),
    **dict.fromkeys(["file", "input_file"], "a file"),
}


def refuse_unsupported(given: dict[str, Any], known: Container[str]) -> None:
    """A route may take some of these fields, which are then `known`."""
    for name, value in given.items():
        if name in _NEUTRAL and name not in known and value not in (None, *_NEUTRAL[name]):
            raise BadValue(f"{name} would change the answer, and is not supported. Leave it out.")
    for turn in _dicts(given.get("messages", given.get("input"))):
        for part in _dicts(turn.get("content", turn.get("output"))):
            if kind := _MEDIA.get(str(part.get("type"))):
                raise BadValue(
                    f"this server reads only text, and the request has {kind}. Leave it out."
                )


def _dicts(given: object) -> list[dict[str, Any]]:
    return [own for own in given if isinstance(own, dict)] if isinstance(given, list) else []
