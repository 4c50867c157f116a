"""Asks SGLang on its own route, which gives token ids where its OpenAI route gives only text."""

from typing import Any

from distill.generate.client import Client

_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


def complete(client: Client, body: dict[str, Any]) -> dict[str, Any]:
    """Takes a request of OpenAI's, and gives the reply that vLLM would."""
    sampling = {name: body[name] for name in _SAMPLING} | {"max_new_tokens": body["max_tokens"]}
    prompt = {"text" if isinstance(body["prompt"], str) else "input_ids": body["prompt"]}
    wanted = {"return_logprob": True, "top_logprobs_num": body["logprobs"]}
    reply = client.ask("/generate", prompt | wanted | {"sampling_params": sampling})
    meta = reply["meta_info"]
    logprobs = {
        "tokens": [f"token_id:{token}" for _, token, _ in meta["output_token_logprobs"]],
        "top_logprobs": [
            {f"token_id:{token}": logprob for logprob, token, _ in ranks}
            for ranks in meta["output_top_logprobs"]
        ],
    }
    return {"choices": [{"text": reply["text"], "logprobs": logprobs}], "usage": meta}
