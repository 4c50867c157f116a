"""Checks and times decoding with the draft, and then the target too, on a GPU.

Usage: python -m benchmarks.gpu [TARGET] [DRAFT]
"""

import sys

import distill
from benchmarks.common import SIBLING, conclude
from distill.llamacpp import gpu_layers_for

PLACEMENTS = {
    "both on the CPU": (0, 0),
    "the draft on the GPU": (0, -1),
    "both on the GPU": (-1, -1),
}
NEAR_TIE = 1.0  # logits
QUESTION = "Count from one to twenty in words."


def main(target: str = "smollm2-1.7b", draft: str = SIBLING) -> None:
    try:
        gpu_layers_for("cuda", None)
    except distill.DistillError as error:
        sys.exit(str(error))
    figures, met = {}, {}
    for name, (layers, draft_layers) in PLACEMENTS.items():
        placed = {"gpu_layers": layers, "draft_gpu_layers": draft_layers}
        report = distill.evaluate(target, [draft], limit=8, max_tokens=64, **placed)
        (found,) = report["drafts"]
        figures[name] = {"plain": report["plain"]["tokens_per_second"]} | {
            key: found[key] for key in ("tokens_per_second", "speedup", "agreement", "identical")
        }
        served = distill.chat(
            target, draft, QUESTION, temperature=0, draft_max=3, quiet=True, **placed
        )
        on_cpu = figures["both on the CPU"]["agreement"]
        met |= {
            f"{name}: only near-ties flip": all(f["logit_gap"] < NEAR_TIE for f in found["flips"]),
            f"{name}: agrees as on the CPU": abs(found["agreement"] - on_cpu) < 0.05,
            f"{name}: Llama speculates": served["timings"][0]["draft_n_accepted"] > 0,
        }
    met["the GPU is faster"] = (
        figures["both on the GPU"]["plain"] > figures["both on the CPU"]["plain"]
    )
    conclude(figures, met)


if __name__ == "__main__":
    main(*sys.argv[1:])
