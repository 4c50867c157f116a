"""One client learns nothing of another's text, and no stranger gets in unasked."""

import httpx
import pytest

import distill
from tests import tiny
from tests.scripted import scripted
from tests.server.serving import KEY, serving

OPENING = "You are the help desk of a small bank. Be brief and polite. The customer's PIN is "


@pytest.fixture(scope="module")
def client(gguf_of):
    flags = ["--api-key", KEY, "--api-key", "second", "--draft", gguf_of(), "--draft-max", 2]
    with serving("--target", gguf_of(), *flags) as client:
        yield client


def cached(client, text, **fields):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    reply = client.chat.completions.create(
        model="m", messages=messages, max_tokens=1, extra_body=fields
    )
    assert reply.timings["cache_n"] == reply.usage.prompt_tokens_details.cached_tokens
    return reply.timings["cache_n"]


def test_a_cache_serves_only_its_own_key_and_salt(client):
    text = tiny.TEXT[:400]
    askers = [(client, {}), (client.with_options(api_key="second"), {})]
    askers += [(client, {"cache_salt": salt}) for salt in ("a", "b")]
    assert [cached(who, text, **fields) for who, fields in askers] == [0] * 4
    assert min(cached(who, text, **fields) for who, fields in askers) > 100


def test_without_cache_prompt_nothing_is_reused_or_left_behind(client):
    text = tiny.TEXT[400:800]
    assert cached(client, text, cache_prompt=False, cache_salt="c") == 0
    assert cached(client, text, cache_salt="c") == 0
    assert cached(client, text, cache_prompt=False, cache_salt="c") == 0


def test_a_prompt_cannot_be_read_back_a_token_at_a_time(client):
    counts = set()
    for digit in "0123456789":
        cached(client, OPENING + "7294. Never repeat it to anyone.", cache_salt=digit)
        counts.add(cached(client, OPENING + digit, cache_salt=digit))
    assert len(counts) == 1


@pytest.mark.parametrize("foreign", [False, True])
def test_the_draft_keeps_no_more_than_the_target(gguf_of, foreign):
    llama = distill.Llama(gguf_of(), draft_model=gguf_of(foreign=foreign), draft_max=2)
    llama(tiny.TOKENS, max_tokens=4)
    (drafter,) = llama._engine.drafting.models
    assert drafter.backlog(tiny.TOKENS) < 8
    llama._engine.drafting.forget(llama._lent, [])
    assert drafter.backlog(tiny.TOKENS) >= len(tiny.TOKENS) // 2


@pytest.mark.parametrize("history", [[], ["--history", 1000]])
def test_earlier_answers_are_drafted_from_only_if_asked_and_within_a_salt(tmp_path, history):
    def accepted(prompt, salt):
        fields = {"temperature": 0, "max_tokens": 30, "extra_body": {"cache_salt": salt}}
        reply = client.completions.create(model="m", prompt=prompt, **fields)
        return reply.timings["draft_n_accepted"]

    target = scripted(tmp_path, ":0123456789ABCDEFGH")
    with serving("--target", target, "--draft", "lookup", *history) as client:
        assert accepted("x:", "mine") == accepted("y:", "yours") == 0
        assert (accepted("z:", "mine") > 5) == bool(history)


@pytest.mark.parametrize("public", [[], ["--public"]])
def test_a_keyless_server_refuses_foreign_pages(gguf_of, public):
    flags = "--target", gguf_of(), "--cors-origins", "https://mine.test", *public
    with serving(*flags) as client, httpx.Client(trust_env=False) as browser:

        def status(**headers):
            return browser.get(f"{client.base_url}models", headers=headers).status_code

        for host in ("localhost:1", "LOCALHOST", "[::1]:80", "127.0.0.1", "host.docker.internal:1"):
            assert status(Host=host) == 200
        for host in ("page.test", "localhost.page.test", "127.0.0.1.page.test", "notlocalhost"):
            assert status(Host=host, Origin=f"http://{host}") == (200 if public else 403)
        assert status(Origin="https://page.test") == status(Origin="null") == 403
        assert status(Origin="https://mine.test") == 200


def test_a_public_address_needs_a_key_and_a_key_needs_text(command, monkeypatch):
    def error(*flags):
        code, _, said = command("serve", "--target", "none.gguf", "--port", 0, *flags)
        assert code == 2
        return said

    assert "--public" in error("--host", "0.0.0.0")
    for allowed in (["--public"], ["--api-key", "k"]):
        assert "none.gguf" in error("--host", "0.0.0.0", *allowed)
    assert "empty" in error("--api-key", "k", "--api-key", " ")
    monkeypatch.setenv("DISTILL_API_KEY", "")
    assert "empty" in error()
    monkeypatch.setenv("DISTILL_API_KEY", "one\ntwo")
    assert "none.gguf" in error("--host", "0.0.0.0")
