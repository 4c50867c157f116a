"""The same command under torchrun, on two gloo processes."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.special import log_softmax

import distill
from distill.formats.rundir import CHECKPOINT, run_text, stored_run
from distill.train import checkpoint
from tests import tiny
from tests.runs import interrupt_training, metrics_of

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
ON_LOOPBACK = [
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]
WORKER = """
import os, signal, sys, torch
from distill import cli
from distill.train.trainer import Trainer
torch.cpu._is_avx512_bf16_supported = lambda: False
step, killed_at = Trainer._step, int(sys.argv.pop())
def logged(trainer, *rest):
    if os.environ["RANK"] == "1":
        print("step", trainer._state.step, flush=True)
        if trainer._state.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
    return step(trainer, *rest)
Trainer._step = logged
cli.main()
"""


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """bfloat16 would turn the order of a sum into a visible difference."""
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)


def torchrun(out, options, killed_at=-1):
    """Its exit code, the steps that the second worker began, and what the workers said."""
    (script := out.with_suffix(".py")).write_text(WORKER)
    flags = [f"--{name}={value}" for name, value in (options | {"out": out}).items()]
    command = [*TORCHRUN, *ON_LOOPBACK, script, "run", *flags, str(killed_at)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    steps = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("step")]
    return done.returncode, steps, done.stdout + done.stderr


def assert_trained_alike(*runs):
    curves = [
        json.loads((run / "run.json").read_text())["stages"]["train"]["curve"] for run in runs
    ]
    one, other = ([(point["tokens"], point["kl"]) for point in curve] for curve in curves)
    assert np.allclose(one, other, rtol=2e-3) and not np.allclose(one[-1][1], one[0][1], rtol=0.01)
    names = "step", "tokens", "learning_rate", "loss", "gradient_norm"
    one, other = ([[line[n] for n in names] for line in metrics_of(run)[1:]] for run in runs)
    assert np.allclose(one, other, rtol=1e-2)


def test_workers_come_and_go_and_train_as_one_process_does(folder_of, tmp_path, monkeypatch):
    """Three batches a step leave one worker idle in the second pass."""
    options = {"teacher": folder_of("qwen2"), "size": "60%", "tokens": "8k", "accumulate": 3}
    options |= {"quant": "Q8_0", "device": "cpu"}
    distill.run(out=(alone := tmp_path / "alone"), until="prune", **options)
    shutil.copytree(alone, shared := tmp_path / "shared")
    distill.run(out=alone, **(options := options | {"until": "train"}))

    code, steps, said = torchrun(shared, options, killed_at=4)
    assert code and steps == [0, 1, 2, 3, 4], said
    ((saved,),) = (map(int, f.stem.split("-")[1:]) for f in shared.glob("checkpoint-*.shards"))
    (shard, *_) = shared.glob("checkpoint-*.shards/shard-00002-*")
    sound = shard.read_bytes()
    shard.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(distill.DistillError, match="damaged"):
        checkpoint.verify(shared / CHECKPOINT)
    shard.write_bytes(sound)
    taken = interrupt_training(monkeypatch, at=6)
    with pytest.raises(KeyboardInterrupt):
        distill.run(out=shared, **options)
    assert 0 < taken[0] == saved <= 4 and not list(shared.glob("checkpoint-*"))

    code, steps, said = torchrun(shared, options)
    assert code == 0 and saved < steps[0] <= taken[-1], said
    assert_trained_alike(alone, shared)
    one, two = (checkpoint.load(run / CHECKPOINT, set())[1] for run in (alone, shared))
    start, saved = (
        load_file(shared / name / "model.safetensors") for name in ("untrained", "student")
    )
    for name in ("layers.0.mlp.up_proj.weight", "layers.0.self_attn.q_proj.bias", "norm.weight"):
        first, second = (
            end("weights")[f"model.{name}"] - start[f"model.{name}"] for end in (one, two)
        )
        assert (first - second).norm() < 0.05 * first.norm()
    assert all(saved[name].equal(weight) for name, weight in two("best").items())


def test_two_workers_make_a_head_from_start_to_finish(folder_of, tmp_path, few_prompts):
    options = {"teacher": folder_of(), "method": "eagle3", "tokens": "4k", "quant": "Q8_0"}
    options |= {"accumulate": 2, "prompts": few_prompts, "device": "cpu"}
    code, steps, said = torchrun(
        shared := tmp_path / "shared", options | {"log-with": "tensorboard"}
    )
    assert len(list(shared.glob("logs/shared/events.*"))) == 1 and "warning: tensor" not in said
    assert code == 0 and steps and said.count("Verdict:") == said.count("Plan:") == 1, said
    state = json.loads((shared / "run.json").read_text())
    assert state["stages"]["generate"]["engine"].endswith("in 2 workers")
    texts = [sample["token"].tobytes() for sample in run_text(shared).samples()]
    assert len(set(texts)) == len(texts) > 6

    shutil.copytree(shared, alone := tmp_path / "alone")
    state["stages"] = {name: state["stages"][name] for name in ("generate", "prune")}
    (alone / "run.json").write_text(json.dumps(state))
    distill.run(out=alone, until="train", **options)
    assert_trained_alike(alone, shared)


def in_two_workers(tmp_path, script, *arguments):
    (path := tmp_path / "worker.py").write_text(script)
    command = [*TORCHRUN, *ON_LOOPBACK, path, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


RUNS = """
import json, sys, torch, distill
from distill.compute import distributed
from distill.commands import run
from distill.generate import scoring
from distill.llamacpp import place
from distill.options import RunOptions
torch.cpu._is_avx512_bf16_supported = lambda: False
scoring._suits_pipeline = lambda teacher: True
runs = [RunOptions(**options) for options in json.loads(sys.argv[1])]
distributed.lead_or_follow(lambda: [run._lead(own, place("cpu")) for own in runs], place("cpu"))
"""


def test_two_workers_give_one_workers_loss_by_every_other_method(folder_of, tmp_path):
    small = str(folder_of(seed=1, num_hidden_layers=2))
    methods = [
        {"method": "dspark"},
        {"method": "medusa", "train": {"learning_rate": 0.02}},
        {"student": small, "train": {"learning_rate": 0.02}},
    ]
    common = {"teacher": str(folder_of()), "tokens": "3k", "quant": "Q8_0", "accumulate": 2}
    shared = []
    for number, own in enumerate(methods):
        options = common | own | {"device": "cpu", "until": "train"}
        distill.run(out=(alone := tmp_path / f"alone-{number}"), **options | {"until": "prune"})
        shutil.copytree(alone, out := tmp_path / f"shared-{number}")
        distill.run(out=alone, **options)
        shared.append(options | {"out": str(out)})
    in_two_workers(tmp_path, RUNS, json.dumps(shared))
    for number in range(len(methods)):
        assert_trained_alike(tmp_path / f"alone-{number}", tmp_path / f"shared-{number}")


def test_a_pipeline_scores_a_corpus_and_a_writers_text_as_transformers_does(folder_of, tmp_path):
    teacher = folder_of("falcon-40b", num_hidden_layers=5)
    (corpus := tmp_path / "corpus.txt").write_text(tiny.TEXT)
    options = {
        "teacher": teacher,
        "writer": folder_of(seed=1),
        "text": corpus,
        "out": tmp_path / "run",
    }
    options |= {"size": "60%", "tokens": "8k", "until": "generate", "device": "cpu"}
    in_two_workers(tmp_path, RUNS, json.dumps([options], default=str))
    made = stored_run(tmp_path / "run").stages.generate
    assert "pipeline of 2 workers" in made.engine
    assert made.corpus_tokens > 1000 < made.writer_tokens == made.tokens - made.corpus_tokens
    for sample in run_text(tmp_path / "run").samples():
        expected = log_softmax(tiny.transformers_logits(teacher, sample["token"].tolist()), 1)
        taught = sample["role"] > 0
        kept = np.take_along_axis(expected, sample["top"], 1)
        assert np.abs(kept - sample["logprob"])[taught].mean() < 0.05
        assert np.abs(kept[:, 0] - expected.max(1))[taught].mean() < 0.02


LOADING = """
import re, sys, torch
from pathlib import Path
from distill.compute import distributed
from distill.llamacpp import place
from distill.train import sharding
from distill.train.model import ModelLearner
from distill.util.machine import trim_heap

def private():
    trim_heap()
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def load(small, large):
    ModelLearner(small, torch.device("cpu"))  # This imports all that is needed.
    size = (large / "model.safetensors").stat().st_size
    before, shard, shares = private(), sharding.shard, []
    sharding.shard = lambda *given: shares.append((private() - before) / size) or shard(*given)
    learner = ModelLearner(large, torch.device("cpu"))
    shares.append((private() - before) / size)
    assert shares[0] < 0.1 and 0.4 < shares[1] < 0.6, shares

work = lambda: distributed.run_on_all(load, *map(Path, sys.argv[1:]))
distributed.lead_or_follow(work, place("cpu"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_worker_holds_only_its_own_half_of_the_student(folder_of, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder_of())
    config.update({"hidden_size": 1024, "intermediate_size": 4096})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "large")
    in_two_workers(tmp_path, LOADING, folder_of(), tmp_path / "large")
