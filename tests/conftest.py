import gc
import os
import sys
from functools import cache
from types import SimpleNamespace

import huggingface_hub
import pytest
from filelock import FileLock

import distill
from distill import cli
from distill.llamacpp.bindings import amx
from distill.models.locating import locate
from distill.models.repository import repository
from tests import tiny, upstream


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """Holds what is slow to make, for all of pytest's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, common_folder):
    os.environ["DISTILL_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    (kernels := common_folder / "kernels").mkdir(exist_ok=True)
    (folder / "kernels").symlink_to(kernels)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A run collects garbage after each stage, and would walk all that earlier tests left."""
    gc.collect()
    gc.freeze()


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
def converted(tmp_path_factory, common_folder):
    """Gives the folder of the models in tests/upstream.py."""
    if not upstream.SOURCE:
        pytest.skip("`make test` fetches llama.cpp's source for this")
    with FileLock(common_folder / "converted.lock"):
        if not (link := common_folder / "converted").exists():
            link.symlink_to(upstream.make_all(tmp_path_factory.mktemp("upstream")))
    return link.resolve()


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
def hub_with(monkeypatch, tmp_path):
    """Puts these files on a mock hub. Gives the list of those that are fetched."""
    fetched = []

    def publish(names, download=None):
        def info(repo, revision, timeout):
            files = [SimpleNamespace(rfilename=name) for name in names]
            return SimpleNamespace(sha=f"{revision}-{tmp_path.name}", siblings=files)

        def fetch(repo, name, revision, **options):
            fetched.append(name)
            return download(repo, name, revision) if download else tmp_path / name

        monkeypatch.setattr(huggingface_hub, "model_info", info)
        monkeypatch.setattr(huggingface_hub, "list_models", lambda **query: [])
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
        repository.cache_clear()
        return fetched

    yield publish
    repository.cache_clear()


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
