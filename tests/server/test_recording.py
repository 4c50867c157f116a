"""`serve --record` keeps answers, and `run --data` trains on them."""

import shutil
import signal
import stat
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.data.split import Data
from distill.engine.scoring import scored
from distill.formats.recording import Recording, is_recording
from distill.formats.rundir import run_text
from distill.llamacpp import Model
from distill.server.recorder import Recorder
from distill.server.recording import agreed_limit
from distill.util.units import parse_bytes
from tests import tiny
from tests.runs import kept_states
from tests.server.serving import serving

SCORES = [scored(n, np.arange(64, dtype=np.float32), 32) for n in range(20)]
QUESTIONS = [f"Where is parcel {number}?" for number in range(40)]


@pytest.fixture(scope="module")
def served(gguf_of, tmp_path_factory):
    """Gives a recording, and the answer to each of its questions."""
    folder = tmp_path_factory.mktemp("served") / "kept"
    answers = {}
    with serving("--target", gguf_of(), "--draft", "lookup", "--record", folder) as client:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(
                model="m", messages=messages, temperature=0, max_tokens=40
            )
            answers[question] = reply
        with pytest.raises(distill.DistillError, match="another server records"):
            distill.serve(gguf_of(), record=folder, port=0)
    return folder, answers


def recorder(folder, most_bytes):
    Recording.claim(folder)
    recording = Recording(folder) if is_recording(folder) else Recording.start(folder, "m", "", "")
    recording.update("", most_bytes)
    return Recorder(recording)


def answer(recorder, first):
    recorder.keep([], [], [first], SCORES)


@given(st.integers(32, 3000), st.integers(0, 99))
def test_the_likeliest_tokens_are_torchs(size, seed):
    logits = np.random.default_rng(seed).normal(0, 4, size).astype(np.float32)
    *_, ids, logprobs = scored(0, logits, 32)
    expected = torch.from_numpy(logits).log_softmax(0).topk(32)
    assert ids == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.numpy(), abs=1e-4)


def test_answers_are_kept_privately_with_the_targets_distributions(served, folder_of):
    folder, answers = served
    exchanges = list(Recording(folder).newest_first())
    assert [e.messages[0]["content"] for e in exchanges] == QUESTIONS[::-1]
    usage, sample = answers[QUESTIONS[-1]].usage, exchanges[0].sample()
    assert (len(exchanges[0].prompt), len(exchanges[0].answer)) == (
        usage.prompt_tokens,
        usage.completion_tokens,
    )
    logits = torch.tensor(tiny.transformers_logits(folder_of(), sample["token"].tolist()))
    expected = logits.log_softmax(1).gather(1, torch.tensor(sample["top"].tolist())).numpy()
    written = sample["role"] > 0
    assert sample["logprob"][written] == pytest.approx(expected[written], abs=0.05)
    assert not any(stat.S_IMODE(p.stat().st_mode) & 0o77 for p in (folder, *folder.glob("*.npz")))


@pytest.mark.parametrize("method", ["prune", "eagle3", "medusa"])
def test_a_run_trains_on_them_without_writing(served, gguf_of, tmp_path, monkeypatch, method):
    folder, _ = served
    monkeypatch.delattr("distill.pipeline.generate.fill_cache")
    options = {"method": method, "tokens": 1000, "until": "train", "quant": "Q8_0"}
    run = distill.run(gguf_of(), data=[folder], out=tmp_path, **options)["run"]
    assert run["stages"]["generate"]["recorded_tokens"] >= 1000 and run["prompts"] == "data"
    model, samples = Model(gguf_of(), vocab_only=True), run_text(tmp_path).samples()
    text = "".join(model.text(sample["token"].tolist()) for sample in samples)
    held_out = [p.messages[0]["content"] for p in Data([folder], held_out_rows=None).held_out]
    assert len(held_out) > 1 and not any(question in text for question in held_out)
    assert all(question in text for question in QUESTIONS[-20:] if question not in held_out)
    if method != "prune":
        kept = kept_states(tmp_path, 128 if method == "medusa" else 3 * 128)
        sizes = np.square(np.concatenate(list(kept))["features"], dtype=float).mean(1)
        assert sizes == pytest.approx(1, abs=0.01)


def test_another_models_recording_is_refused(served, gguf_of, tmp_path):
    with pytest.raises(distill.DistillError, match="answers of another model"):
        distill.serve(gguf_of(seed=1), record=served[0], port=0)


def test_someone_elses_folder_is_left_alone(gguf_of, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tmp_path.chmod(0o755)
    with pytest.raises(distill.DistillError, match="is no recording"):
        distill.serve(gguf_of(), record=tmp_path, port=0)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755 and len(list(tmp_path.iterdir())) == 1


def test_the_oldest_answers_make_room_across_restarts(tmp_path):
    for firsts in (range(4), range(4, 9)):
        kept = recorder(tmp_path, 15_000)
        for first in firsts:
            answer(kept, first)
        kept.close()
    assert [e.prompt[0] for e in Recording(tmp_path).newest_first()] == [8, 7, 6]
    assert sum(file.stat().st_size for file in tmp_path.glob("*.npz")) <= 15_000


@pytest.mark.parametrize("damage", [lambda data: data[:900], lambda data: b"", bytes.swapcase])
def test_a_damaged_answer_is_named_and_left_out(tmp_path, capsys, damage):
    kept = recorder(tmp_path, 1 << 20)
    answer(kept, 1), answer(kept, 2), kept.close()
    file = Recording(tmp_path).files()[1]
    file.write_bytes(damage(file.read_bytes()))
    assert [e.prompt[0] for e in Recording(tmp_path).newest_first()] == [1]
    assert f"{file} is damaged" in capsys.readouterr().err


def test_a_full_disk_does_not_stop_the_answers(tmp_path, monkeypatch, capsys):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    kept = recorder(tmp_path, 1 << 20)
    monkeypatch.setattr(np, "savez", full)
    answer(kept, 1), answer(kept, 2)
    kept.close()
    assert capsys.readouterr().err.count("not being recorded") == 1


def test_a_limit_is_kept_and_lowering_it_needs_consent(gguf_of, tmp_path, command):
    def count(*flags, answers=0):
        with serving("--target", gguf_of(), "--record", tmp_path, *flags) as client:
            for _ in range(answers):
                client.completions.create(model="m", prompt="a", max_tokens=1)
        return len(Recording(tmp_path).files())

    assert count("--record-limit", "10GiB", answers=4) == 4
    for file in Recording(tmp_path).files():
        with file.open("ab") as padded:
            padded.truncate(1 << 30)
    assert count(answers=1) == 5 and Recording(tmp_path).limit == 10 << 30
    lower = "--record-limit", "2.5GiB"
    code, _, error = command(
        "serve", "--target", gguf_of(), "--record", tmp_path, *lower, "--port=0"
    )
    assert code == 2 and "oldest 2 of the 5 answers" in error and "--yes" in error
    assert len(Recording(tmp_path).files()) == 5 and count(*lower, "--yes") == 3


@pytest.mark.parametrize("text", ["10", "1.5", "10 apples", "0GiB", "1,5GB", "1GB 2", "-1GB"])
def test_a_size_needs_a_unit(text):
    with pytest.raises(distill.DistillError, match="unit"):
        parse_bytes(text)
    assert (parse_bytes("10 B"), parse_bytes("2GiB"), parse_bytes(7)) == (10, 2 << 30, 7)
    assert (parse_bytes("1.5g"), parse_bytes("500MB")) == (3 << 29, 500_000_000)


def test_one_huge_answer_does_not_push_out_the_rest(tmp_path):
    kept = recorder(tmp_path, 15_000)
    answer(kept, 1)
    kept.keep([], [], [2] * 9000, SCORES)
    kept.close()
    assert [e.prompt[0] for e in Recording(tmp_path).newest_first()] == [1]


def test_sigterm_records_all_that_was_answered(gguf_of, tmp_path):
    with serving("--target", gguf_of(), "--record", tmp_path, stop=signal.SIGTERM) as client:
        client.completions.create(model="m", prompt=list(map(str, range(100))), max_tokens=1)
    assert len(Recording(tmp_path).files()) == 100


def test_a_recording_of_version_1_goes_on(tmp_path):
    stored = Path(__file__).parents[1] / "stored/release-4"
    folder = shutil.copytree(stored / "recording", tmp_path / "kept")
    with tarfile.open(stored / "runs.tar.xz") as archive:
        archive.extract("./teacher.gguf", tmp_path, filter="data")
    before = [exchange.messages for exchange in Recording(folder).newest_first()]
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    for _ in range(2):
        with serving("--target", tmp_path / "teacher.gguf", "--record", folder) as client:
            client.chat.completions.create(model="m", messages=before[0], tools=tools, max_tokens=1)
    after = list(Recording(folder).newest_first())
    assert [exchange.messages for exchange in after[2:]] == before and len(before) == 12
    assert after[0].tools == tools and Recording(folder).index.format == 2


def test_a_recording_of_version_1_over_the_usual_limit_loses_nothing(tmp_path):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "stored/release-4/recording", tmp_path / "k"
    )
    with Recording(folder).files()[3].open("ab") as padded:
        padded.truncate(2 << 30)
    with pytest.raises(distill.DistillError, match="oldest 4 of the 12"):
        agreed_limit(folder, None, None)
    assert agreed_limit(folder, 3 << 30, None) == 3 << 30
