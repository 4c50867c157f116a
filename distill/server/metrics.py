"""Adds up what the server has done, and writes that for Prometheus under llama-server's names."""

from distill.decode.speculation import Speculation

CONTENT_TYPE = "text/plain; version=0.0.4"


def exposition(counts: Speculation, answers: int, running: int, waiting: int) -> str:
    """`counts` are those of the `answers` that have ended."""
    reading = counts.prompt_tokens / counts.prompt_seconds if counts.prompt_seconds else 0
    rows = [
        ("prompt_tokens_total", counts.prompt_tokens, "Tokens of prompts that were read."),
        ("prompt_tokens_cached_total", counts.reused_tokens, "Those that came from a cache."),
        ("prompt_seconds_total", counts.prompt_seconds, "Seconds until first tokens."),
        ("tokens_predicted_total", counts.tokens + answers, "Tokens that were written."),
        ("tokens_predicted_seconds_total", counts.seconds, "Seconds after first tokens."),
        ("spec_decode_num_drafts_total", counts.steps, "Steps, counted for each answer."),
        ("spec_decode_num_draft_tokens_total", counts.drafted, "Guesses that were verified."),
        ("spec_decode_num_accepted_tokens_total", counts.accepted, "Those that were right."),
        ("spec_decode_acceptance", counts.acceptance, "Right guesses over verified ones."),
        ("spec_decode_tokens_per_step", counts.tokens_per_step, "Plain decoding has 1."),
        ("prompt_tokens_seconds", reading, "Tokens of a prompt in a second."),
        ("predicted_tokens_seconds", counts.tokens_per_second, "Tokens of an answer in a second."),
        ("requests_processing", running, "Answers that are under way."),
        ("requests_deferred", waiting, "Answers that wait for their turn."),
    ]
    return "".join(
        f"# HELP llamacpp:{name} {about}\n"
        f"# TYPE llamacpp:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"llamacpp:{name} {value}\n"
        for name, value, about in rows
    )
