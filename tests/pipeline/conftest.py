import pytest

from tests.release.stored import unpack


@pytest.fixture
def small_run(tmp_path, monkeypatch):
    """Gives the options of a run that takes a few seconds, in a folder that holds its inputs."""
    monkeypatch.chdir(unpack(4, tmp_path))
    inputs = {"teacher": "teacher.gguf", "prompts": "prompts.txt", "out": "run"}
    return inputs | {"method": "medusa", "quant": "Q8_0", "tokens": 500, "threads": 1}
