"""Runs, plans and commands on a GPU, and on one that is too small."""

from dataclasses import replace

import pytest

import distill
from distill.engine.drafts import SELF, DraftSource
from distill.formats.gguf_file import GGUFFile
from distill.generate import capacity
from distill.llamacpp import Model, open_slot
from distill.llamacpp.contexts import Context
from distill.llamacpp.devices import gpus
from distill.llamacpp.devices.fitting import SPARE, Needs
from distill.llamacpp.devices.offload import Offload
from tests import tiny


@pytest.fixture
def room(monkeypatch):
    """Makes the GPUs report so many bytes in all, beyond those that are always left free."""

    def leave(total):
        described, each = gpus._described, int(total / len(gpus.gpus()))
        monkeypatch.setattr(
            gpus, "_described", lambda handle: replace(described(handle), free=SPARE + each)
        )

    return leave


@pytest.fixture
def allocated(logged):
    """Gives the MiB of each kind of buffer that llama.cpp says a call put on GPUs."""

    def by(call):
        rows = [line.split() for line in logged(call) if " buffer size = " in line]
        rows = [row for row in rows if not row[1].startswith("CPU") and "Host" not in row[1]]
        return {kind: sum(float(r[-2]) for r in rows if r[2] == kind) for kind in ("model", "KV")}

    return by


def needed(path, offload, context):
    free = [gpu.free for gpu in gpus.gpus()]
    return Needs(GGUFFile(path), context, offload.ggml_cache_type).on_each(offload, free).sum()


@pytest.mark.parametrize(
    "offload", [Offload(-1), Offload(3), Offload(-1, 2), Offload(-1, -1), Offload(-1, 0, "q8_0")]
)
def test_the_estimate_is_what_llamacpp_allocates(gguf_of, allocated, offload):
    path = gguf_of("qwen3-moe")
    sizes = allocated(lambda: open_slot(Model(path, offload=offload), 512, 1))
    needs = Needs(GGUFFile(path), 512, offload.ggml_cache_type)
    weights = needs.share(offload) * (needs.weights + needs.experts).sum()
    assert weights / 2**20 == pytest.approx(sizes["model"], abs=0.03)
    assert needs.cache[needs.first_layer(offload) :].sum() / 2**20 == pytest.approx(
        sizes["KV"], abs=0.02
    )


def test_serving_keeps_experts_in_ram_and_quantises_the_cache(gguf_of, allocated):
    path = gguf_of("qwen3-moe")

    def chat(**options):
        return allocated(lambda: distill.chat(path, "lookup", "Hi", max_tokens=9, **options))

    whole, fitted = chat(), chat(n_cpu_moe=-1, cache_type="Q8_0")
    assert fitted["model"] < 0.8 * whole["model"] and fitted["KV"] < 0.6 * whole["KV"]


def test_a_target_that_does_not_fit_gives_up_layers(gguf_of, few_prompts, room, capsys):
    room(0.8 * needed(gguf_of(), Offload(-1), 4096))
    report = distill.evaluate(gguf_of(), ["lookup"], prompts=few_prompts, max_tokens=9)
    assert report["machine"]["gpu_layers"] in range(5)
    assert "To fit the GPU's memory" in capsys.readouterr().err
    forced = distill.evaluate(gguf_of(), ["lookup"], prompts=few_prompts, gpu_layers=-1)
    assert forced["machine"]["gpu_layers"] == -1


@pytest.mark.parametrize("method", ["prune", "eagle3", "dspark", "medusa"])
def test_a_run_ends_with_a_draft_that_was_measured_on_the_gpu(
    gguf_of, few_prompts, tmp_path, method
):
    size = {"size": "50%"} if method == "prune" else {}
    report = distill.run(
        gguf_of(), method=method, tokens="2k", prompts=few_prompts, out=tmp_path / "run", **size
    )
    assert report["machine"]["gpu_layers"] == -1 and report["drafts"][0]["agreement"] > 0


def test_a_target_that_fills_the_gpu_gets_through_a_run(
    gguf_of, few_prompts, room, tmp_path, monkeypatch
):
    monkeypatch.setattr(capacity, "suits_torch", lambda *_: False)
    context = capacity.FEWEST_ON_GPU * capacity.CONVERSATION
    room(free := 1.5 * needed(gguf_of(), Offload(-1), context))
    held, opened = [], Context._open

    def counted(self, *args):
        if self.model.gpu_layers:
            held.append(self.cells)
        return opened(self, *args)

    monkeypatch.setattr(Context, "_open", counted)
    options = {"method": "medusa", "tokens": "40k", "prompts": few_prompts}
    distill.run(gguf_of(), out=tmp_path / "run", until="generate", **options)
    cache = Needs(GGUFFile(gguf_of()), max(held), Offload().ggml_cache_type).cache.sum()
    assert free / 4 < cache < free


def test_the_plan_holds_the_target_to_llamacpps_gpus(gguf_of, room):
    def plan(**options):
        return distill.plan_run(gguf_of(), method="medusa", **options)

    assert plan()["gpu_bytes"] > 0 and plan()["fits"]
    room(len(gpus.gpus()) * (1000 - SPARE))
    assert "memory on each GPU" in plan(gpu_layers=-1, device="cpu")["reasons"][0]
    assert plan()["fits"]


def test_the_search_for_a_self_draft_writes_no_copies(gguf_of, monkeypatch):
    path = gguf_of(num_hidden_layers=6)
    on_cpu = DraftSource(SELF).load_for(Model(path), 1)
    written = []
    write = distill.llamacpp.layers.cutting.write_gguf
    monkeypatch.setattr(
        "distill.llamacpp.layers.cutting.write_gguf", lambda *a: written.append(a[0]) or write(*a)
    )
    draft = DraftSource(SELF, -1).load_for(Model(path, offload=Offload(-1)), 1)
    assert draft.gpu_layers == -1 and len(written) == 1 and on_cpu.shares_weights
    assert open_slot(draft, 32, 1).feed(tiny.TOKENS[:4]).shape == (1, 512)


@pytest.mark.parametrize("size", ["2MiB", "3MiB", "64MiB"])
def test_a_cache_of_experts_keeps_the_answer(gguf_of, logged, size):
    def said(**options):
        llama = distill.Llama(
            gguf_of("qwen3-moe"), n_gpu_layers=-1, draft_model="lookup", **options
        )
        return llama(tiny.TOKENS, max_tokens=30, temperature=0)["choices"][0]["text"]

    assert said(moe_cache=size, verbose=False) == said(verbose=False)
    lines = logged(
        lambda: distill.chat(gguf_of("qwen3-moe"), None, "Hi", max_tokens=2, moe_cache=size)
    )
    assert any("MoE cache" in line for line in lines)


@pytest.mark.parametrize(("kind", "cause"), [("llama", "has none"), ("qwen3-moe", "too small")])
def test_a_cache_of_experts_that_cannot_work_is_refused(gguf_of, kind, cause):
    with pytest.raises(distill.DistillError, match=cause):
        distill.chat(gguf_of(kind), None, "Hi", max_tokens=2, moe_cache="1MiB")
    with pytest.raises(distill.DistillError, match=cause):
        distill.Llama(gguf_of(kind), n_gpu_layers=-1, moe_cache="1MiB", verbose=False)
