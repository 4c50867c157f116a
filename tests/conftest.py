import os
import sys
from functools import cache

import pytest
from hypothesis import settings

import distill
from distill import cli
from distill.llamacpp import amx
from distill.models.locating import locate
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["DISTILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def tiles_for_the_stock_class():
    """On a CPU with AMX it would crash after any test that trained in bfloat16."""
    amx.restore_tiles(os.cpu_count())


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(
        lambda *args, **options: tiny.make(tmp_path_factory.mktemp("model"), *args, **options)
    )


@pytest.fixture(scope="session")
def gguf_of(folder_of):
    @cache
    def gguf(*args, quant="F32", **options):
        folder = folder_of(*args, **options)
        distill.export_gguf(folder, path := folder.with_suffix(f".{quant}.gguf"), quant=quant)
        return path

    return gguf


@pytest.fixture(scope="session")
def pretrained():
    def fetch(name):
        try:
            return locate(name)
        except distill.DistillError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def steady_target(pretrained, tmp_path_factory):
    """For comparing answers: at Q8_0, the size of a batch can move logits by 0.4."""
    path = tmp_path_factory.mktemp("steady") / "135m.gguf"
    distill.export_gguf(pretrained("smollm2-135m"), path, quant="F16")
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line; gives its exit code, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["distill", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def few_prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(
        "Name a river.\nCount: one, two, three, one, two\n"
    )
    return path
