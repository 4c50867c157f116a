"""Says what is installed, for `distill --version`."""

from importlib.metadata import version

from distill.llamacpp import kernel
from distill.llamacpp.advice import ways_to_go_faster
from distill.llamacpp.bindings.library import llama_cpp_version
from distill.llamacpp.devices.gpus import back_ends, gpus
from distill.util.machine import cores


def describe() -> str:
    rows = {
        "draftsmith": version("draftsmith"),
        "llama.cpp": llama_cpp_version(),
        "back ends": ", ".join([*back_ends(), *(gpu.name for gpu in gpus())]),
        "kernel": kernel.in_use() or f"none: ours {kernel.obstacle()}",
        "threads": str(cores()),
    }
    lines = [*rows.items(), *(("faster", way) for way in ways_to_go_faster())]
    return "\n".join(f"{name:<11} {value}" for name, value in lines)
