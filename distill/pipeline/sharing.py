"""Fills `share/` with what can be published as it is: the draft, its card and its licences."""

import re
import shutil
from pathlib import Path

from distill.engine.drafts import MTP, draft_gguf, is_fileless
from distill.eval.report.card import write_shared_card
from distill.export.convert import MADE_BY, convert, tensor_types
from distill.formats.gguf_file import GGUFFile, is_gguf
from distill.formats.report import DraftReport, Report
from distill.formats.rundir import DRAFT, SHARE
from distill.methods import heads
from distill.models.fingerprint import model_fingerprint
from distill.models.hub import HEAD_KINDS
from distill.models.licence import CARD, read_licence
from distill.models.locating import short_name
from distill.pipeline.job import Job
from distill.util.files import atomic
from distill.util.progress import note

_QUANT = re.compile(r"([-.:](I?Q\d\w*|B?F16|F32))?(-\d{5}-of-\d{5})?(\.gguf)?$", re.IGNORECASE)
_SIDECAR = re.compile(f"({HEAD_KINDS})-")  # llama.cpp finds these anywhere in a name.


def share(job: Job, report: Report, earlier: str | None) -> str | None:
    """Gives the draft's name there, if it may be there. It replaces that of the `earlier` name."""
    folder = job.config.folder / SHARE
    if job.sources.are_private and not job.shares:
        note(
            f"The draft has learnt from your own text, so it goes into {folder} only with --share."
        )
        return None
    model = _QUANT.sub("", short_name(job.config.teacher.name), 1)
    draft = job.config.folder / DRAFT
    path = folder / shared_name(model, report.drafts[0], draft)
    if path.exists() and not _is_ours(path):
        note(f"{path} is not ours, so it stays, and nothing is written beside it.")
        return None
    if not path.exists() or model_fingerprint(path) != model_fingerprint(draft):
        with atomic(path) as scratch:
            shutil.copyfile(draft, scratch)
    if earlier and earlier != path.name and _is_ours(folder / Path(earlier).name):
        (folder / Path(earlier).name).unlink()
    _graft(job, report, model)
    licence = read_licence(draft)
    for name, text in licence.files.items():
        if not (folder / name).exists():
            with atomic(folder / name) as scratch:
                scratch.write_bytes(text)
    with_figures = job.shares or not job.is_report_private
    write_shared_card(folder / CARD, report, path.name, licence.stated(), with_figures=with_figures)
    return path.name


def shared_name(model: str, draft: DraftReport, file: Path) -> str:
    """Only a head that stock llama.cpp can run gets the prefix that it looks for."""
    model = _SIDECAR.sub(lambda match: match[0].upper(), model)
    quant = next(iter(tensor_types(file)))
    if draft.kind not in heads():
        return f"draft-{model}-{quant}.gguf"
    kind = heads()[draft.kind].sidecar_kind(GGUFFile(file))
    if "llama-server" not in draft.commands:
        return f"{model}-{quant}.{kind}.draftsmith.gguf"
    return f"{kind}-{model}-{quant}.gguf"


def _graft(job: Job, report: Report, model: str) -> None:
    """If another model's multi-token head is the fastest, it becomes this one's sidecar."""
    best = next((draft for draft in report.drafts if draft.name == report.best), None)
    if best and best.kind == MTP and not is_fileless(best.name):
        file = draft_gguf(best.name)
        if not (path := job.config.folder / SHARE / shared_name(model, best, file)).exists():
            convert(file, path, None)


def _is_ours(path: Path) -> bool:
    return path.is_file() and is_gguf(path) and MADE_BY in GGUFFile(path).metadata
