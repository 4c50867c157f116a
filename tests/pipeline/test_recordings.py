"""Only the teacher's own predictions are trained on, whichever model was recorded."""

import numpy as np
import pytest
import torch

import distill
from distill.data.split import Data
from distill.formats.rundir import run_text
from distill.formats.samples import Role
from distill.llamacpp import Model
from tests import tiny
from tests.server.serving import serving

QUESTIONS = [f"Where is parcel {number}?" for number in range(30)]


@pytest.fixture(scope="module")
def recording(gguf_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "kept"
    with serving("--target", gguf_of(quant="Q4_0"), "--record", folder, "--threads", 1) as client:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            client.chat.completions.create(model="m", messages=messages, max_tokens=70, seed=0)
    return folder


@pytest.mark.parametrize(
    ("teacher", "keeps_answers"), [({}, True), ({"seed": 1}, False), ({"foreign": True}, False)]
)
def test_another_files_recording(
    recording, folder_of, gguf_of, tmp_path, capsys, teacher, keeps_answers
):
    options = {"size": "50%", "quant": "Q8_0", "tokens": 1200, "until": "generate", "threads": 1}
    run = distill.run(gguf_of(**teacher), data=[recording], out=tmp_path, **options)["run"]
    assert f"holds the answers of {gguf_of(quant='Q4_0').name}" in capsys.readouterr().err
    assert bool(run["stages"]["generate"].get("recorded_tokens")) == keeps_answers
    model, samples = Model(gguf_of(**teacher), vocab_only=True), run_text(tmp_path).samples()
    held_out = {p.messages[0]["content"] for p in Data([recording], held_out_rows=None).held_out}
    assert len(held_out) > 1
    for sample in samples:
        tokens, written = sample["token"].tolist(), sample["role"] == Role.ANSWER
        (asked,) = (question for question in QUESTIONS if question in model.text(tokens))
        assert asked not in held_out
        logits = torch.tensor(tiny.transformers_logits(folder_of(**teacher), tokens))
        own = logits.log_softmax(1).gather(1, torch.tensor(sample["top"].tolist())).numpy()
        assert np.abs(sample["logprob"] - own)[written].mean() < 0.05
