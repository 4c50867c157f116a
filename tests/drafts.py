"""Gives a tiny target with each kind of draft."""

import pytest

import distill
from tests.methods.test_published import PAIRS

OURS = ["lookup", "model", "trimmed", "translated", "self", "eagle3", "dspark", "medusa"]
PUBLISHED = ["-".join(pair[:2]) for pair in PAIRS]
HYBRIDS = ["qwen35-qwen3.gguf", "qwen3-qwen35.gguf"]


@pytest.fixture(scope="module", params=[*OURS, *PUBLISHED, *HYBRIDS])
def pair(request, gguf_of, tmp_path_factory):
    if (kind := request.param) not in OURS:
        converted = request.getfixturevalue("converted")
        target, draft = kind.split("-", 1)
        return converted / f"{target}.gguf", draft if draft == "mtp" else converted / draft
    out = tmp_path_factory.mktemp(kind)
    if kind in ("eagle3", "dspark", "medusa"):
        options = {"tokens": "4k", "quant": "F32", "until": "export", "device": "cpu"}
        distill.run(gguf_of(), method=kind, out=out, **options)
    elif kind == "trimmed":
        distill.export_gguf(gguf_of(), out / "draft.gguf", quant="Q8_0", head_tokens=480)
    others = {"model": gguf_of(quant="Q4_0"), "translated": gguf_of(foreign=True)}
    return gguf_of(), kind if kind in ("lookup", "self") else others.get(kind, out / "draft.gguf")
