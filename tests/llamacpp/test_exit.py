"""Metal aborts a process that ends while it still holds any of the GPU's memory."""

import subprocess
import sys
from collections import Counter

SCRIPT = """
import ctypes, os, sys, llama_cpp, distill
from pathlib import Path
from distill.llamacpp import Model, open_slot
from distill.llamacpp.bindings import library

def told(name):
    call = getattr(llama_cpp, name)
    def telling(*arguments):
        os.write(1, f"{name}\\n".encode())
        return call(*arguments)
    for module in (llama_cpp, llama_cpp.llama_cpp):
        setattr(module, name, telling)

for name in ("model_load_from_file", "model_free", "init_from_model", "free"):
    told(f"llama_{name}")
library.FREES_AT_EXIT = True
path = sys.argv[1]
kept = open_slot(Model(Path(path)), 64, 1), distill.Llama(path, draft_model=path)
kept[1]("a", max_tokens=4)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # as a library's cache might
"""


def test_every_model_and_context_is_freed_before_the_process_ends(gguf_of):
    done = subprocess.run([sys.executable, "-c", SCRIPT, gguf_of()], capture_output=True, text=True)
    calls = Counter(done.stdout.split())
    assert done.returncode == 0, done.stderr
    assert calls["llama_free"] == calls["llama_init_from_model"] >= 3
    assert calls["llama_model_free"] == calls["llama_model_load_from_file"] >= 3
