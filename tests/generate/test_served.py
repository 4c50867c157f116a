"""A teacher behind a server: stock llama-server where it is built, and mocks of the others."""

import json
import os
import threading
from contextlib import contextmanager
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

import distill
from benchmarks.servers import serving
from distill import DistillError
from distill.data.prompts import Prompt
from distill.export.tokenizer import tokenizer_of
from distill.formats.cache import Cache
from distill.formats.rundir import run_text
from distill.formats.samples import Role
from distill.generate import client
from distill.generate.endpoint import Endpoint, Server
from distill.generate.generate import fill_cache
from distill.generate.reading import LlamaCppReader
from distill.llamacpp import Model, open_slot, place
from distill.models.weights import Weights
from distill.util.budget import Allowance
from tests import tiny

LLAMA_SERVER = os.environ.get("LLAMA_SERVER")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)


@cache
def loaded(folder):
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(folder) for kind in kinds]


@torch.no_grad()
def completion(folder, body, dialect, shift=0):
    """SGLang names tokens by text, after the temperature. vLLM is as 0.36's source has it.

    It names them by id if asked, and lists the chosen token first, even from beyond the top. Its
    text has no end token, and the log-probabilities of a prompt have ranks.
    """
    (model, tokenizer), prompt, heat = loaded(folder), body["prompt"], body["temperature"]
    prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else [t + shift for t in prompt]
    rng, made, ranks = np.random.default_rng(body.get("seed", 0)), [], []

    def name(token):
        by_id = dialect == "vLLM" and body.get("return_tokens_as_token_ids")
        return f"token_id:{token - shift}" if by_id else tokenizer.decode([token])

    while len(made) < min(body["max_tokens"], 12) and tokenizer.eos_token_id not in made:
        logits = model(torch.tensor([prompt + made]) % tiny.VOCAB).logits[0, -1].numpy()
        logprob = log_softmax(logits / ((heat or 1) if dialect == "SGLang" else 1))
        top = np.argsort(-logits)[: body.get("top_k") or None].tolist()
        whole = [t for t in top if "\ufffd" not in tokenizer.decode([t])] if len(made) < 9 else top
        made.append(whole[np.argmax(logits[whole] + heat * rng.gumbel(size=len(whole)))])
        listed = [made[-1], *np.argsort(-logits)[: body["logprobs"]].tolist()]
        ranks.append({name(token): float(logprob[token]) for token in listed})
    logprobs = {"tokens": list(map(name, made)), "top_logprobs": ranks}
    scored = {}
    if dialect == "vLLM" and (count := body.get("prompt_logprobs")):
        rows = model(torch.tensor([prompt])).logits[0].log_softmax(1)
        scored["prompt_logprobs"] = [None] + [
            {
                str(t): {"logprob": row[t].item(), "rank": int((row >= row[t]).sum())}
                for t in [token, *row.topk(count).indices.tolist()]
            }
            for token, row in zip(prompt[1:], rows, strict=False)
        ]
    text = tokenizer.decode([token for token in made if token != tokenizer.eos_token_id])
    return {
        "choices": [{"text": text, "logprobs": logprobs} | scored],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(made)},
    }


@contextmanager
def mock(complete, key=None, models=({"id": "m"},), location=None, retry_after="0"):
    """`complete` turns a request into a reply, or into a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            known = {"/v1/models": {"data": models}, "/props": {"total_slots": 3}}
            self.reply(known.get(urlsplit(self.path).path, 404))

        def do_POST(self):
            self.reply(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, answer):
            answer = answer if self.headers["Authorization"] == (key and f"Bearer {key}") else 401
            if answer:  # else it hangs up
                self.send_response(answer if isinstance(answer, int) else 200)
                if answer == 429:
                    self.send_header("Retry-After", retry_after)
                if location:
                    self.send_header("Location", location)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def written(teacher, url, folder, tokens, prompts=()):
    cache, arguments = Cache(folder, ""), (Weights(teacher), tokenizer_of(teacher), list(prompts))
    options = {"placement": place(), "seed": 0, "server": Server(url, "m")}
    fill_cache(*arguments, cache, Allowance(tokens=tokens), **options)
    assert cache.written >= 0.6 * tokens
    return cache.samples()


def assert_the_teachers(sample, logits, tolerance):
    expected, taught = log_softmax(logits, 1), sample["role"] > 0
    given = taught[:, None] & (sample["logprob"] > -6)
    kept = np.take_along_axis(expected, sample["top"], 1)
    assert np.abs(kept - sample["logprob"])[given].max() < tolerance
    assert all(len(set(top)) == len(top) for top in sample["top"][taught].tolist())


@pytest.mark.parametrize("dialect", ["vLLM", "SGLang"])
def test_the_cache_has_the_teachers_distribution_despite_faults(folder_of, tmp_path, dialect):
    folder, calls = folder_of(), iter(range(10**6))

    def complete(body):
        fault = {3: 429, 5: 503, 8: None}.get(next(calls) % 11, False)
        if body["logprobs"] > 20 or len(body["prompt"]) > 250:
            return 400
        return completion(folder, body, dialect) if fault is False else fault

    with mock(complete) as url:
        samples = written(folder, url, tmp_path, 900)
    assert any((sample["role"] == Role.ANSWER).any() for sample in samples)
    for sample in samples:
        assert_the_teachers(
            sample, tiny.transformers_logits(folder, sample["token"].tolist()), 0.02
        )


def test_a_run_trains_on_a_servers_text(folder_of, tmp_path, command, monkeypatch, few_prompts):
    folder = folder_of()
    with mock(lambda body: completion(folder, body, "vLLM"), key="secret") as url:
        arguments = ["run", "--teacher", folder, "--teacher-url", url, "--tokens", "1k"]
        arguments += ["--until", "train", "--out", tmp_path / "run"]
        code, _, said = command(*arguments)
        assert code == 2 and client.KEY in said and not (tmp_path / "run").exists()
        monkeypatch.setenv(client.KEY, "secret")
        code, _, said = command(*arguments)
    assert code == 0 and "EAGLE-3 head is ruled out" in said
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    first, *_, last = stages["train"]["curve"]
    assert stages["generate"]["engine"] == "a server" and last["kl"] < first["kl"]
    assert command(*arguments, "--until", "export")[0] == 0  # the server is no longer needed
    assert not (tmp_path / "run/target.gguf").exists()  # nor has the teacher been loaded
    assert command("check", "--target", folder, "--draft", tmp_path / "run/draft.gguf")[0] == 0
    code, shown, _ = command(*arguments, "--until", "eval", "--prompts", few_prompts)
    assert code == 0 and "Verdict" in shown


@pytest.mark.parametrize(
    "fault, words",
    [
        ("other ids", "another tokenizer"),
        ("other counts", "another tokenizer"),
        ("no logprobs", "no top log-probabilities"),
        ("broken", "answered 500"),
    ],
)
def test_a_server_that_will_not_do_is_refused(folder_of, fault, words):
    def complete(body):
        reply = completion(folder_of(), body, "vLLM", shift=fault == "other ids")
        reply["usage"]["prompt_tokens"] += 5 * (fault == "other counts")
        if fault == "no logprobs":
            reply["choices"][0]["logprobs"] = None
        return 500 if fault == "broken" else reply

    with mock(complete) as url, pytest.raises(DistillError, match=words):
        Endpoint(Server(url, "m"), tokenizer_of(folder_of()))
    with pytest.raises(DistillError, match="did not answer"):
        Endpoint(Server(url, "m"), tokenizer_of(folder_of()))


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "file:///x", "http://", "http://a:hush@127.0.0.1:1"]
)
def test_only_a_plain_http_address_is_taken(url):
    with pytest.raises(DistillError, match="plain HTTP address") as refusal:
        client.Client(url)
    assert "hush" not in str(refusal.value)


def test_sglang_is_asked_for_token_ids(folder_of, tmp_path):
    def generate(body):
        asked = body["sampling_params"]
        request = {
            "prompt": body.get("text") or body["input_ids"],
            "logprobs": body["top_logprobs_num"],
        }
        request |= {"return_tokens_as_token_ids": True, "top_k": asked["top_k"]}
        request |= {"max_tokens": asked["max_new_tokens"], "temperature": asked["temperature"]}
        reply = completion(folder_of(), request, "vLLM")
        given = reply["choices"][0]["logprobs"]

        def listed(ranks):
            return [[value, int(name.partition(":")[2]), None] for name, value in ranks]

        meta = reply["usage"] | {
            "output_token_logprobs": listed((name, 0) for name in given["tokens"]),
            "output_top_logprobs": [listed(ranks.items()) for ranks in given["top_logprobs"]],
        }
        return {"text": reply["choices"][0]["text"], "meta_info": meta}

    with mock(generate, models=[{"id": "m", "owned_by": "sglang"}]) as url:
        for sample in written(folder_of(), url, tmp_path, 300):
            logits = tiny.transformers_logits(folder_of(), sample["token"].tolist())
            assert_the_teachers(sample, logits, 0.02)


def test_the_named_model_is_asked_without_penalties(folder_of):
    bodies, models = [], [{"id": "owner/Small"}, {"id": "owner/Large"}]

    def complete(body):
        bodies.append(body)
        return completion(folder_of(), body, "vLLM")

    def chosen(*names):
        Endpoint(Server(url, *names), tokenizer_of(folder_of()))
        return bodies[-1]["model"]

    with mock(complete, models=models) as url:
        assert chosen("models/large.gguf") == "owner/Large"
        assert chosen("large", "owner/Small") == "owner/Small"
        for names in (["medium"], ["large", "other"]):
            with pytest.raises(DistillError, match=r"--teacher-model.*owner/Small, owner/Large"):
                chosen(*names)
    kinds = "repetition", "repeat", "frequency", "presence"
    assert {tuple(body[f"{kind}_penalty"] for kind in kinds) for body in bodies} == {(1, 1, 0, 0)}


@pytest.mark.parametrize(
    ("fault", "waits", "words"),
    [
        (429, [7] * 8, "answered 429"),
        (503, [1, 2, 4, 8, 16, 32, 60, 60], "answered 503"),
        (None, [1, 2], "did not answer"),
        (400, [], "answered 400"),
    ],
)
def test_a_fault_is_retried_as_its_kind_deserves(monkeypatch, fault, waits, words):
    asked, waited = [], []
    monkeypatch.setattr(client, "_FIRST_WAIT", 1)
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waited.append))
    with mock(lambda body: asked.append(body) or fault, retry_after="7") as url:
        (teacher := client.Client(url)).ask("/v1/models")
        with pytest.raises(DistillError, match=words):
            teacher.ask("/v1/completions", {"prompt": "Hello"})
    assert list(map(int, waited)) == waits and len(asked) == len(waits) + 1


def test_a_bad_proxy_is_refused_and_its_password_not_shown(monkeypatch):
    """Making a client sends nothing."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", "ftp://me:hush@127.0.0.1:1")
    with pytest.raises(DistillError, match="HTTPS_PROXY") as refusal:
        client.Client("https://teacher.invalid")
    assert "hush" not in str(refusal.value)


def test_a_proxy_is_used_for_any_other_machine(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with mock(None, models=["the proxy's"]) as proxy, mock(None, models=["its own"]) as url:
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        assert client.Client("http://teacher.invalid").ask("/v1/models")["data"] == ["the proxy's"]
        assert client.Client(url).ask("/v1/models")["data"] == ["its own"]


@pytest.mark.parametrize(
    ("address", "safe"),
    [
        *((f"http://{host}:1", True) for host in ("127.0.0.1", "127.0.0.2", "[::1]", "LocalHost")),
        ("https://teacher.invalid", True),
        *((f"HTTP://{host}.invalid", False) for host in ("teacher", "localhost", "127.0.0.1")),
    ],
)
def test_a_key_leaves_this_machine_unencrypted_only_if_that_is_meant(monkeypatch, address, safe):
    """Making a client sends nothing."""
    client.Client(address)
    monkeypatch.setenv(client.KEY, "hush")
    if not safe:
        monkeypatch.setenv(client.KEY_OVER_HTTP, "0")
        with pytest.raises(DistillError, match="unencrypted") as refusal:
            client.Client(address)
        assert "hush" not in str(refusal.value)
        monkeypatch.setenv(client.KEY_OVER_HTTP, "1")
    client.Client(address)


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_is_named_and_not_followed(monkeypatch, status):
    monkeypatch.setenv(client.KEY, "hush")
    asked = []
    with (
        mock(lambda body: asked.append(body) or 200, "hush") as other,
        mock(lambda _: status, "hush", location=other) as url,
        pytest.raises(DistillError, match=f"redirects to {other}"),
    ):
        client.Client(url).ask("/v1/completions", {"prompt": "private"})
    assert not asked


def test_a_malformed_key_is_refused_and_not_shown(monkeypatch):
    monkeypatch.setenv(client.KEY, "hush\nhush")
    with pytest.raises(DistillError, match="one line") as refusal:
        client.Client("http://127.0.0.1:1")
    assert "hush" not in str(refusal.value)


@pytest.mark.skipif(not LLAMA_SERVER, reason="$LLAMA_SERVER names no llama-server")
def test_stock_llama_server_as_the_teacher(steady_target, pretrained, tmp_path):
    split = Prompt([{"role": "user", "content": "Repeat this: fox 🦊 fox 🦊 fox 🦊 fox 🦊"}])
    with serving([LLAMA_SERVER, "-m", steady_target, "-c", 2048, "-np", 4]) as url:
        samples = written(steady_target, url, tmp_path, 900, [split])
        with pytest.raises(DistillError, match="another tokenizer"):
            Endpoint(Server(url, "m"), tokenizer_of(pretrained("distilgpt2")))
    context = open_slot(Model(steady_target), 512, 2)
    for sample in samples:
        context.rewind(0)
        assert_the_teachers(sample, context.feed(sample["token"].tolist(), len(sample)), 0.25)


def test_a_server_scores_a_corpus_and_writes_for_a_head(folder_of, gguf_of, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text(tiny.TEXT[:1500])
    options = {"method": "eagle3", "tokens": 2000, "text": corpus, "until": "train"}
    options |= {"text_weight": 0.5, "quant": "Q8_0"}
    with mock(partial(completion, folder_of(), dialect="vLLM")) as url:
        stages = distill.run(gguf_of(), teacher_url=url, out=tmp_path / "a", **options)["run"][
            "stages"
        ]
    assert 0 < stages["generate"]["corpus_tokens"] < stages["generate"]["tokens"]
    assert stages["train"]["curve"][-1]["kl"] < stages["train"]["curve"][0]["kl"]
    sample = run_text(tmp_path / "a").samples()[0]
    local = LlamaCppReader(Model(gguf_of()), 1).scored(sample)
    assert np.abs(local["logprob"] - sample["logprob"]).max() < 0.05
    with (
        mock(partial(completion, folder_of(), dialect="SGLang")) as url,
        pytest.raises(distill.DistillError, match="no prompt_logprobs"),
    ):
        distill.run(gguf_of(), teacher_url=url, out=tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()
