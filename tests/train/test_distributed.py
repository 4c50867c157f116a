"""The same command under torchrun, on two gloo processes."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import distill
from distill.formats.rundir import CHECKPOINT, run_text
from distill.train import checkpoint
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
    ((saved, rank),) = (map(int, f.stem.split("-")[1:]) for f in shared.glob("checkpoint-*"))
    taken = interrupt_training(monkeypatch, at=6)
    with pytest.raises(KeyboardInterrupt):
        distill.run(out=shared, **options)
    assert 0 < taken[0] == saved <= 4 and rank == 1 and not list(shared.glob("checkpoint-*"))

    code, steps, said = torchrun(shared, options)
    assert code == 0 and saved < steps[0] <= taken[-1], said
    assert_trained_alike(alone, shared)
    one, two = (checkpoint.load(run / CHECKPOINT, set())[1] for run in (alone, shared))
    start, saved = (
        load_file(shared / name / "model.safetensors") for name in ("untrained", "student")
    )
    for name in ("layers.0.mlp.up_proj.weight", "layers.0.self_attn.q_proj.bias", "norm.weight"):
        first, second = (
            end["weights"][f"model.{name}"] - start[f"model.{name}"] for end in (one, two)
        )
        assert (first - second).norm() < 0.05 * first.norm()
    assert all(saved[name].equal(weight) for name, weight in two["best"].items())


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
