"""The teacher reads text that is there already, as transformers does."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from distill.compute.linear import exact_linear
from distill.data.corpus import passages
from distill.formats.samples import Role, states_of
from distill.generate import reading
from distill.llamacpp import Model
from distill.models.weights import Weights
from distill.util.errors import DistillError
from tests import tiny

LONG = {"max_position_embeddings": 2048}


@pytest.mark.parametrize("layers", [(), (1, 3), (4,)])
@pytest.mark.parametrize("engine", ["llama.cpp", "torch"])
def test_its_distributions_and_states_are_transformers(
    folder_of, gguf_of, monkeypatch, engine, layers
):
    monkeypatch.setattr(reading, "fastest_linear", lambda device: exact_linear)
    if engine == "torch":
        reader = reading.TorchReader(Weights(folder_of(**LONG)), torch.device("cpu"), layers)
    else:
        reader = reading.LlamaCppReader(Model(gguf_of(**LONG)), 1, layers)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(**LONG))
    for length, first in ((40, 0), (1100, 600)):
        (sample,) = tiny.samples(1, length)
        sample["role"][:first], sample["role"][first:] = Role.GIVEN, Role.ANSWER
        with torch.no_grad():
            output = model(torch.tensor([sample["token"].tolist()]), output_hidden_states=True)
        scored = reader.scored(sample)
        expected = output.logits[0, first:].log_softmax(1)
        own = expected.gather(1, torch.tensor(scored["top"][first:].tolist())).numpy()
        assert np.abs(own - scored["logprob"][first:]).max() < 0.05
        assert np.abs(own - expected.topk(32).values.numpy()).max() < 0.05
        if layers:
            states = torch.cat([output.hidden_states[layer][0] for layer in layers], 1)
            size = states.square().mean(1).sqrt().numpy()
            states = functional.rms_norm(states, states.shape[1:]).numpy()
            for features in (states_of(scored), reader.states(sample)):
                assert tiny.error(features[:, :-1].astype(float), states) < 0.05
                assert np.exp(features[:, -1].astype(float)) == pytest.approx(size, rel=0.05)


DOCUMENTS = ["A first one, with a comma.", "Then a second.\nIt has two lines."]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", '{"text": "A first one, with a comma."}\n\n{"text": null}\n{"text": "@"}\n'),
        ("c.json", '[{"id": 1, "Content": "A first one, with a comma."}, {"Content": "@"}]'),
        ("c.csv", 'id;Text\n1;A first one, with a comma.\n;\n2;"#"\n'),
    ],
)
def test_a_corpus_is_read_from_its_column(tmp_path, name, content):
    second = DOCUMENTS[1]
    content = content.replace("#", second).replace("@", second.replace("\n", "\\n"))
    (tmp_path / name).write_text(content)
    assert list(passages(tmp_path / name)) == list(passages(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize("gap", ["\n", " ", ""])
def test_a_long_document_is_parted_and_loses_nothing(tmp_path, gap):
    text = gap.join(f"word{n}" for n in range(5000))
    (path := tmp_path / "c.jsonl").write_text(json.dumps({"text": text}))
    found = list(passages(path))
    assert "".join(found) == text and all(2000 <= len(own) <= 4001 for own in found[:-1])
    assert all(own.endswith(gap) for own in found[:-1])


@pytest.mark.parametrize(
    ("content", "cause"), [('{"messages": []}', "its fields are messages"), ("", "has no text")]
)
def test_what_is_no_corpus_is_refused(tmp_path, content, cause):
    (path := tmp_path / "c.jsonl").write_text(content)
    with pytest.raises(DistillError, match=cause):
        list(passages(path))
