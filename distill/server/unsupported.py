"""These fields of other servers would change an answer, so they are refused instead of ignored."""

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
    "verbosity": ("medium",),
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
# The order of llama-server's samplers that we have, with their other names.
_ORDER = ["penalties", "top_k", "typ_p", "top_p", "min_p", "temperature"]
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "nucleus": "top_p", "temp": "temperature"}
_IDLE = ("dry", "top_n_sigma", "xtc")  # Their settings are refused unless they do nothing.


def refuse_unsupported(given: dict[str, Any]) -> None:
    if (samplers := given.get("samplers")) is not None and _order_of(samplers) != _ORDER:
        raise BadValue(f"samplers can only be in the order {', '.join(_ORDER)}. Leave it out.")
    for name, value in given.items():
        if name in _NEUTRAL and value is not None and value not in _NEUTRAL[name]:
            raise BadValue(f"{name} would change the answer, and is not supported. Leave it out.")


def _order_of(samplers: object) -> list[str]:
    names = map(str, samplers) if isinstance(samplers, list) else str(samplers).split(";")
    return [_ALIASES.get(name, name) for name in names if name not in _IDLE]
