"""`distill.Llama` against `llama_cpp.Llama`, on a pretrained model."""

import json
import pickle
import subprocess
import sys

import llama_cpp
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from scipy.special import log_softmax

import distill
from tests import tiny
from tests.markov import CheapCosts, make_eager
from tests.stock import StockLlama

STORY = "The fox ran to the river, and the fox ran to the hill. Then the"
ASK = [{"role": "user", "content": "Name three colours, and say where each is found."}]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "bright": {"type": "boolean"}},
    "required": ["colour", "bright"],
}
QUIET = {"n_ctx": 1024, "verbose": False, "n_threads": 2}


def eager(llama):
    make_eager(llama._engine.drafting)
    return llama


@pytest.fixture(scope="module")
def path(steady_target):
    return str(steady_target)


@pytest.fixture(scope="module")
def stock(path):
    return StockLlama(path, logits_all=True, **QUIET)


@pytest.fixture(scope="module")
def ours(path, tmp_path_factory):
    distill.export_gguf(path, draft := tmp_path_factory.mktemp("draft") / "d.gguf", quant="Q4_0")
    return distill.Llama(model_path=path, draft_model=str(draft), draft_max=3, **QUIET)


def essence(reply):
    """Without ids and times."""
    if not isinstance(reply, dict):
        return [essence(chunk) for chunk in reply]
    return reply["choices"], reply.get("usage")


@pytest.mark.parametrize("special", [False, True])
def test_tokens_are_spelt_as_the_stock_class_spells_them(ours, stock, special):
    short = [n for n in range(stock.n_vocab()) if len(ours.detokenize([n], special=True)) <= 32]
    for start in ([], [stock.token_bos()]):
        tokens = start + np.random.default_rng(0).choice(short, 500).tolist() + [2]
        assert ours.detokenize(tokens, special=special) == stock.detokenize(tokens, special=special)


def test_a_token_of_over_32_bytes_is_spelt_whole(ours):
    text = b"#" + b"-" * 200 + b"\n" + b" " * 70 + b"x"
    tokens = ours.tokenize(text, add_bos=False)
    assert ours.detokenize(tokens) == text
    assert max(len(ours.detokenize([token])) for token in tokens) > 32


def forbid_the(tokens, logits):
    logits[260] = -np.inf
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "stream": True, "stop": ["fox ran", "."]},
        {"temperature": 0, "max_tokens": 1},
        {"temperature": 0, "repeat_penalty": 1.3, "frequency_penalty": 1, "presence_penalty": 0.5},
        {"temperature": 0, "logit_bias": {260: -20, 253: 3}, "echo": True},
        {"temperature": 0, "logits_processor": llama_cpp.LogitsProcessorList([forbid_the])},
        {"temperature": 0, "grammar": llama_cpp.LlamaGrammar.from_string('root ::= [a-m ]+ "."')},
        {"seed": 1, "stream": True},
        {"seed": 2, "temperature": 1.2, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
        {"seed": 3, "mirostat_mode": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_completions_are_the_stock_classs(stock, ours, options):
    options = {"max_tokens": 16} | options
    assert essence(ours(STORY, **options)) == essence(stock(STORY, **options))
    assert ours.speculation.drafted or options["max_tokens"] == 1


def test_chats_are_the_stock_classs(stock, ours):
    options = {"max_tokens": 20, "seed": 5, "stream": True}
    mine, theirs = (essence(m.create_chat_completion(ASK, **options)) for m in (ours, stock))
    assert mine == theirs and ours.speculation.tokens_per_step > 1


def test_json_is_the_stock_classs(stock, ours):
    """Text that a schema forces comes in the tokenizer's own tokens, which may be fewer."""
    options = {"max_tokens": 20, "seed": 5}
    options["response_format"] = {"type": "json_object", "schema": SCHEMA}
    mine, theirs = (m.create_chat_completion(ASK, **options)["choices"] for m in (ours, stock))
    assert mine == theirs and ours.speculation.tokens_per_step > 1


def test_tools_are_called_as_in_the_stock_class(stock, ours):
    tool = {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}
    mine, theirs = (
        llama.create_chat_completion(ASK, tools=[tool], tool_choice=tool, temperature=0)
        for llama in (ours, stock)
    )
    call = mine["choices"][0]["message"]["tool_calls"][0]["function"]
    assert call == theirs["choices"][0]["message"]["tool_calls"][0]["function"]
    assert json.loads(call["arguments"]).keys() == {"colour", "bright"}


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_stock_classs(stock, ours, stream):
    def rows(llama):
        reply = llama(STORY, max_tokens=8, temperature=0, logprobs=3, stream=stream)
        parts = [part["choices"][0]["logprobs"] for part in (reply if stream else [reply])]
        return [row for part in parts if part for row in zip(*part.values(), strict=True)]

    mine, theirs = rows(ours), rows(stock)
    assert len(mine) == 8
    for own, other in zip(mine, theirs, strict=True):
        assert own[:2] == other[:2] and own[2] == pytest.approx(other[2], abs=0.05)
        assert own[3] == pytest.approx(other[3], abs=0.05)


def test_callbacks_see_only_real_tokens_and_the_right_logits(stock, ours):
    def seen_by(llama):
        seen = []

        def watch(tokens, logits):
            seen.append((tokens.tolist(), int(logits.argmax())))
            return logits

        llama(STORY, max_tokens=12, temperature=0, stop=["."], logits_processor=[watch])
        return seen

    expected, stopped = seen_by(stock), []
    assert seen_by(ours) == expected

    def stop(tokens, logits):
        stopped.append((tokens.tolist(), int(logits.argmax())))
        return len(stopped) >= 4

    assert ours(STORY, temperature=0, stopping_criteria=stop)["usage"]["completion_tokens"] == 3
    assert stopped[:4] == expected[:4]


def test_past_512_tokens_with_the_prefix_reused(stock, ours):
    prompt = stock.tokenize(tiny.TEXT.encode())[:505]
    for extra in ([], [253, 260]):
        mine, theirs = (m(prompt + extra, max_tokens=16, seed=1) for m in (ours, stock))
        assert essence(mine) == essence(theirs) and mine["usage"]["total_tokens"] > 512
    assert ours.speculation.reused_tokens >= 505 and ours.speculation.prompt_tokens <= 2


class TestOnTinyModels:
    @pytest.fixture
    def pair(self, gguf_of):
        target, options = str(gguf_of("qwen2")), {"n_ctx": 256, "verbose": False, "n_threads": 1}
        draft = StockLlama(str(gguf_of("qwen2", quant="Q4_0")), **options)
        ours = eager(distill.Llama(target, draft_model=draft, **options))
        draft.close()
        return ours, StockLlama(target, **options)

    @staticmethod
    def greedy(llama, prompt=tiny.TOKENS[:9], tokens=24):
        return essence(llama(prompt, max_tokens=tokens, temperature=0))

    def test_trees_give_the_same_text_up_to_the_end_of_the_context(self, pair):
        ours, stock = pair
        options = {"max_tokens": None, "temperature": 0, "logit_bias": {0: -99, 2: -99}}
        prompt = (tiny.TOKENS * 5)[:220]
        ours._engine.drafting.controller.costs.verify = [1] * 16
        reply = ours(prompt, **options)
        assert essence(reply) == essence(stock(prompt, **options))
        assert reply["usage"]["total_tokens"] == 256
        assert ours.speculation.drafted > ours.speculation.drafted_at.total()

    @pytest.mark.parametrize("taken", range(1, 8))
    def test_an_abandoned_stream_leaves_it_usable(self, pair, taken):
        ours, stock = pair
        streams = [llama.generate(tiny.TOKENS[:9], temp=0) for llama in pair]
        mine, theirs = ([next(stream) for _ in range(taken)] for stream in streams)
        assert mine == theirs and ours.eval_tokens == stock.eval_tokens
        assert ours.sample(temp=0) == stock.sample(temp=0)
        state = ours.save_state()
        assert self.greedy(ours, [9, 8, 7]) == self.greedy(stock, [9, 8, 7])
        with pytest.raises(ValueError, match="used since"):
            next(streams[0])
        ours.load_state(state)
        longer = tiny.TOKENS[:9] + mine
        assert self.greedy(ours, longer) == self.greedy(stock, longer)
        assert ours.speculation.prompt_tokens == 1

    def test_an_answer_that_ends_inside_a_character_is_kept(self, gguf_of, pair):
        lead = pair[0].tokenize("é".encode(), add_bos=False)[0]

        def cut_at(length):
            def process(tokens, logits):
                logits[lead if len(tokens) == length - 1 else 70] = 1e4
                return logits

            return {"temperature": 0, "logits_processor": [process]}

        # The stock class writes past `max_tokens` here, so it is right only one token sooner.
        mine = pair[0]([5, 6], max_tokens=5, **cut_at(7))
        (theirs,) = pair[1]([5, 6], max_tokens=4, **cut_at(7))["choices"]
        assert mine["choices"] == [theirs] and theirs["text"] == "dddd"
        assert mine["usage"]["completion_tokens"] == 5
        short = distill.Llama(gguf_of("gpt2"), draft_model="lookup", n_ctx=1024, verbose=False)
        (choice,) = short([5] * 500, max_tokens=None, **cut_at(513))["choices"]
        assert len(choice["text"]) >= 12 and choice["finish_reason"] == "length"

    @pytest.mark.parametrize(
        "options",
        [
            {"n_batch": 8},
            {"n_ubatch": 2},
            {"n_ctx": 8},
            {"n_ctx": 0},
        ],
        ids=str,
    )
    def test_unusual_contexts(self, gguf_of, options):
        target, options = str(gguf_of("qwen2")), {"verbose": False} | options
        ours = eager(distill.Llama(target, draft_model=target, **options))
        expected = self.greedy(StockLlama(target, **options), tokens=8)
        assert self.greedy(ours, tokens=8) == expected and ours.speculation.drafted

    def test_a_quantised_cache_is_as_exact_as_in_the_stock_class(self, gguf_of):
        """llama.cpp rounds the queries too, and our kernel does not, so a near-tie can differ."""
        target, options = str(gguf_of("qwen2")), {"verbose": False, "logits_all": True}
        exact = StockLlama(target, type_k=0, type_v=0, **options)
        options |= {"flash_attn": True, "type_k": 8, "type_v": 8}
        plain, stock = distill.Llama(target, **options), StockLlama(target, **options)
        for llama in (exact, plain, stock):
            llama.eval(tiny.TOKENS)
        rows = slice(len(tiny.TOKENS))
        ours, theirs = (tiny.error(x.scores[rows], exact.scores[rows]) for x in (plain, stock))
        assert ours < 1.15 * theirs
        plain.reset()
        drafted = eager(distill.Llama(target, draft_model=target, **options))
        assert self.greedy(drafted, tokens=8) == self.greedy(plain, tokens=8)
        assert drafted.speculation.drafted

    def test_the_draft_can_be_replaced(self, gguf_of):
        ours = distill.Llama(gguf_of(), draft_max=2, verbose=False)
        for draft in (None, gguf_of(), None):
            ours.draft_model = draft
            self.greedy(ours)
            assert bool(ours.speculation.accepted) == bool(draft)

    def test_a_seed_repeats_its_steps_whatever_was_timed(self, gguf_of):
        ours, runs = distill.Llama(gguf_of("qwen2"), draft_model="lookup", verbose=False), []
        for _ in range(2):
            reply = ours(
                tiny.TOKENS[:9] * 3, max_tokens=40, seed=1, temperature=0.3, logit_bias={5: 9, 6: 9}
            )
            runs.append((essence(reply), ours.speculation.drafted_at, ours.speculation.steps))
            self.greedy(eager(ours))
        assert runs[0] == runs[1] and runs[0][1]

    def test_tokens_can_be_sent_and_appended(self, pair):
        """The stock class aborts on `send`, so it is given the whole context instead."""
        ours, stock = pair
        stream = ours.generate([5, 6, 7], temp=0)
        context = [5, 6, 7, next(stream), next(stream), 40, 41]
        assert stream.send([40, 41]) == next(stock.generate(context, temp=0))
        appended = next(ours.generate([50], temp=0, reset=False))
        assert appended == next(stock.generate([*context, 50], temp=0))

    def test_ctrl_c_in_either_model_leaves_it_usable(self, pair, monkeypatch):
        ours, decode = pair[0], llama_cpp.llama_process
        for countdown in range(1, 8):
            calls = iter(range(countdown, 0, -1))

            def interrupted(*arguments, calls=calls):
                status = decode(*arguments)
                if next(calls) == 1:
                    raise KeyboardInterrupt
                return status

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(llama_cpp, "llama_process", interrupted)
                self.greedy(ours)
            assert self.greedy(ours) == self.greedy(pair[1])

    def test_it_pickles_caches_and_closes(self, gguf_of, pair):
        ours = distill.Llama(gguf_of("qwen2"), draft_model="lookup", draft_max=2, verbose=False)
        twin = pickle.loads(pickle.dumps(ours))
        twin.set_cache(llama_cpp.LlamaRAMCache())
        for prompt in ([5, 6, 5, 6, 5], [9, 9], [5, 6, 5, 6, 5]):
            assert self.greedy(twin, prompt) == self.greedy(pair[1], prompt)
        assert twin.draft_max == 2 and twin.speculation.reused_tokens == 4
        stream = ours.generate([5, 6])
        next(stream)
        ours.close()
        for use in (lambda: next(stream), lambda: next(ours.generate([5]))):
            with pytest.raises(ValueError):
                use()

    @pytest.mark.parametrize("logits_all", [False, True])
    def test_echoed_logprobs_are_transformers(self, folder_of, gguf_of, logits_all):
        ours = distill.Llama(gguf_of(), draft_model=gguf_of(), logits_all=logits_all, verbose=False)
        reply = ours(tiny.TEXT[:300], max_tokens=1, temperature=0, echo=True, logprobs=0)
        tokens = list(ours.eval_tokens)
        expected = tiny.transformers_logits(folder_of(), tokens)
        first, *rest, _ = reply["choices"][0]["logprobs"]["token_logprobs"]
        chosen = log_softmax(expected, 1)[np.arange(len(tokens) - 1), tokens[1:]]
        assert first is None and rest == pytest.approx(chosen, abs=0.05) and len(rest) > 64
        assert not logits_all or tiny.error(np.array(ours.eval_logits), expected) < 0.01

    def test_drafts_cross_between_the_classes(self, gguf_of, pair):
        target, prompt = str(gguf_of("qwen2")), tiny.TOKENS[:9] * 2
        for length in (None, 3):
            draft = distill.GGUFDraft(gguf_of("qwen2", quant="Q4_0"), draft_max=length)
            draft._controller._loads(1).costs = CheapCosts()
            stock = StockLlama(target, draft_model=draft, logits_all=True, verbose=False)
            for text in (prompt, [7, 8, 9]):
                assert self.greedy(stock, text) == self.greedy(pair[1], text)
            assert draft.speculation.accepted > 10
        for given in (draft, LlamaPromptLookupDecoding()):
            ours = distill.Llama(target, draft_model=given, draft_max=3, verbose=False)
            assert self.greedy(ours, prompt) == self.greedy(pair[1], prompt)
            assert ours.speculation.drafted

    @pytest.mark.parametrize(
        "options, message",
        [
            ({"grammar": llama_cpp.LlamaGrammar.from_string("root ::= (")}, "can't parse"),
            ({"logit_bias": dict.fromkeys(range(512), -np.inf)}, "no token is allowed"),
            ({"prompt": [5, 512]}, "outside the vocabulary"),
            ({"prompt": []}, "has 0 tokens"),
            ({"prompt": [5] * 300}, "exceed context window"),
        ],
    )
    def test_what_would_abort_llamacpp_raises(self, pair, options, message):
        with pytest.raises((ValueError, distill.DistillError), match=message):
            pair[0](**{"prompt": [5]} | options)
        assert self.greedy(pair[0]) == self.greedy(pair[1])

    def test_a_draft_that_wont_do_is_refused_at_load(self, gguf_of):
        for options, message in (
            ({"draft_model": gguf_of(vocab_size=768)}, "distill export"),
            ({"draft_model": "missing.gguf"}, "no model at"),
            ({"draft_model": 3}, "Give a path"),
            ({"draft_model": "lookup", "draft_max": -1}, "0 to 64"),
            ({"draft_model": "lookup", "embedding": True}, "embedding"),
        ):
            with pytest.raises(ValueError, match=message):
                distill.Llama(gguf_of(), verbose=False, **options)

    @pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="there is a GPU")
    def test_a_missing_gpu_is_reported(self, gguf_of):
        with pytest.warns(RuntimeWarning, match="whl/cu124"):
            distill.Llama(gguf_of(), n_gpu_layers=-1, verbose=False)
        with pytest.raises(ValueError, match="whl/cu124"):
            distill.Llama(gguf_of(), draft_model=gguf_of(), draft_gpu_layers=-1, verbose=False)


def test_it_needs_no_torch_and_keeps_no_logits(gguf_of):
    script = """
import sys, psutil
sys.modules['torch'] = sys.modules['transformers'] = None
from tests.stock import StockLlama
from distill import Llama
llama = Llama(sys.argv[1], draft_model=sys.argv[1], draft_max=3, n_ctx=2048, verbose=False)
options = dict(temperature=0, logprobs=1, logit_bias={0: -99, 2: -99})
llama([5] * 512, max_tokens=8, **options)
before = psutil.Process().memory_info().rss
assert llama([6] * 1000, max_tokens=500, **options)['usage']['total_tokens'] == 1500
print(psutil.Process().memory_info().rss - before)
"""
    wide = gguf_of(vocab_size=32768, num_hidden_layers=1, max_position_embeddings=2048)
    grown = int(subprocess.check_output([sys.executable, "-c", script, wide]))
    assert grown < 0.2 * 1500 * 32768 * 4
