"""A file that is written over gives the old answer or a clear error, and never ends the process."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.llamacpp import Model, kernel, open_slot
from distill.llamacpp.bindings import library
from distill.llamacpp.residence import Watch
from distill.util.errors import FileChanged
from tests import tiny


@pytest.fixture(params=["Q8_0", "F16"])
def path(request, gguf_of, tmp_path):
    return Path(shutil.copy(gguf_of(quant=request.param), tmp_path / "served.gguf"))


def text(llama):
    llama.reset()
    return llama(tiny.TOKENS[:9], max_tokens=9, temperature=0)["choices"][0]["text"]


@pytest.mark.parametrize("own_kernel", [True, False])
def test_a_pass_that_is_under_way_reads_nothing_from_the_file(path, own_kernel):
    context = open_slot(Model(path, own_kernel=own_kernel), 64, 1)
    before = context.feed(tiny.TOKENS).copy()
    context.rewind(0)
    context.model.watch = Watch()  # as if it had just looked
    path.write_bytes(b"")
    assert np.array_equal(context.feed(tiny.TOKENS), before)


def test_a_mapped_file_that_changed_is_refused_and_one_that_moved_is_not(path, gguf_of):
    moved, written = (distill.Llama(shutil.copy(path, path.with_stem(name))) for name in "ab")
    before = text(moved)
    Path(shutil.copy(gguf_of(seed=1), path)).replace(moved.model_path)
    shutil.copyfile(gguf_of(seed=1), written.model_path)
    assert text(moved) == before
    for use in (text, lambda llama: llama.eval([5])):
        with pytest.raises(FileChanged, match="written over"):
            use(written)


def test_without_mmap_the_file_is_not_needed(path):
    expected = text(distill.Llama(path, verbose=False))
    llama = distill.Llama(path, use_mmap=False, verbose=False)
    path.write_bytes(b"")
    assert text(llama) == expected and bool(llama._workspace) == bool(kernel.in_use())


@pytest.mark.parametrize("load", [Model, distill.Llama])
def test_ctrl_c_while_llamacpp_logs_is_not_swallowed(gguf_of, monkeypatch, load):
    class Pattern:
        def match(self, line):
            if b"load_tensors" in line:
                signal.raise_signal(signal.SIGINT)

    path = gguf_of()
    monkeypatch.setattr(library, "_WINDOWED", Pattern())
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load(path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)


def test_ctrl_c_while_llamacpp_quantises_writes_nothing(gguf_of, tmp_path):
    script = """
import os, signal, subprocess
from distill.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
wait = subprocess.Popen.communicate
def interrupted(self, *arguments, **options):
    os.kill(os.getpid(), signal.SIGINT)
    return wait(self, *arguments, **options)
subprocess.Popen.communicate = interrupted
main()
"""
    flags = "export", gguf_of(), "--out", tmp_path / "out.gguf", "--quant", "Q4_K_M"
    assert subprocess.run([sys.executable, "-c", script, *flags]).returncode == 130
    assert not list(tmp_path.iterdir())
