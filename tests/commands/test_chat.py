import contextlib
import io
import json
import re
from importlib.metadata import version

import llama_cpp
import pytest

from distill.llamacpp import kernel
from tests import odd
from tests.scripted import scripted
from tests.stock import StockLlama


def test_chat_streams_colours_accepted_tokens_and_gives_the_speed(steady_target, command):
    path = steady_target
    flags = ["--target", path, "--draft", path, "--draft-max", 2, "--temperature", 0]
    code, out, error = command("chat", *flags, "--max-tokens", 10, "--colour", "Name a river.")
    expected = StockLlama(str(path), verbose=False).create_chat_completion(
        [{"role": "user", "content": "Name a river."}], temperature=0, max_tokens=10
    )["choices"][0]["message"]["content"]
    assert code == 0 and re.sub(r"\x1b\[\d+m", "", out) == expected + "\n"
    assert out.count("\x1b[32m") == 6 and "6 of 6 drafted" in error and "a second" in error


def test_old_turns_make_way_in_a_long_conversation(gguf_of, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Tell me more about rivers and lakes.\n\n" * 8))
    flags = ["--target", gguf_of(), "--draft", "lookup", "--context", 256, "--max-tokens", 8]
    code, out, error = command("chat", *flags, "--seed", 1, "--json")
    result = json.loads(out)
    assert code == 0 and len(result["messages"]) == 16 and "no longer fit" in error
    assert result["timings"][1]["cache_n"] > 0
    code, _, error = command("chat", *flags, "word " * 300)
    assert code == 2 and "--context" in error


@pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="there is a GPU")
@pytest.mark.parametrize("flag", ["--gpu-layers=-1", "--draft-gpu-layers=-1", "--device=cuda"])
def test_a_missing_gpu_is_reported_with_the_install_command(gguf_of, command, flag):
    code, _, error = command("chat", "--target", gguf_of(), "--draft", gguf_of(), flag, "Hello")
    assert code == 2 and "llama-cpp-python/whl/cu124" in error


def test_an_answer_that_the_locale_cannot_spell_is_still_printed(tmp_path, command):
    target = scripted(tmp_path, "\nQé✅")
    with contextlib.redirect_stdout(io.TextIOWrapper(piped := io.BytesIO(), "cp1252")):
        code = command("chat", "--target", target, "--temperature", 0, "Hello")[0]
        assert code == 0 and piped.getvalue() == b"Q\xe9?\n"


def test_a_file_that_llamacpp_refuses_gets_its_reason(gguf_of, tmp_path, command):
    blob = odd.rewritten(gguf_of(), tmp_path / "blob", dims={"vision.weight": (32, 32)})
    code, _, error = command("chat", "--target", blob, "Hello")
    assert code == 2 and "wrong number of tensors" in error and "--context" not in error


def test_the_version_names_what_is_installed(command):
    code, out, _ = command("--version")
    assert code == 0 and version("draftsmith") in out and llama_cpp.__version__ in out
    assert "CPU" in out and (kernel.in_use() or "none") in out


def test_the_version_says_what_would_be_faster(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "NVIDIA" not in (before := command("--version")[1]) and "unset" not in before
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv(kernel.SWITCH, "off")
    out = command("--version")[1]
    assert "whl/cu124" in out and ("unset $DISTILL_KERNEL" in out) == bool(kernel.suitable())
