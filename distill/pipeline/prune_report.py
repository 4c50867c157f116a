"""Compares a cut with its teacher and a smaller quantisation, and writes the report's files."""

import gc
import shlex
from collections.abc import Callable
from pathlib import Path

from distill.eval.comparing.sheets import Paper
from distill.eval.report import page, pruned_page
from distill.families.metadata import file_summary
from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.pruning import Comparison, Pruned, Sheet
from distill.formats.quant import QUANTS, Quant
from distill.llamacpp.bindings.quantiser import quantise, quantised_bytes
from distill.models.hub import hub_id
from distill.models.licence import CARD, read_licence
from distill.pruning.job import PruneJob
from distill.pruning.texts import Texts
from distill.util.errors import DistillError
from distill.util.files import remove, write_json
from distill.util.progress import note

REPORT, PAGE = "prune.json", "prune.html"

_AS_LARGE = 1.02  # The rival may take so many times the cut's bytes.


def compared(teacher: Path, cut: Path, texts: Texts, job: PruneJob, scratch: Path) -> Comparison:
    """Takes two GGUFs. Only one model is in memory at a time."""
    corpus = [sample["token"].tolist() for sample in texts.reporting] if job.text else []
    paper = Paper(job.placement, job.data.held_out, corpus)

    def sheet_of(path: Path, title: str, quant: str | None = None) -> Sheet:
        gc.collect()
        return paper.sheet_of(path, title, quant)

    sheets = {"teacher": sheet_of(teacher, "the teacher"), "cut": sheet_of(cut, "the cut")}
    rival, path = None, scratch / ".rival.partial"
    if quant := _write_rival(teacher, _AS_LARGE * gguf_bytes(cut), path):
        rival = sheet_of(path, f"the teacher at {quant.name}", quant.name)
    remove(path)
    prompts = [prompt.messages[-1]["content"] for prompt in paper.shown]
    return Comparison(machine=job.placement.machine(), prompts=prompts, **sheets, rival=rival)


def compare(report: Pruned, comparison: Callable[[], Comparison]) -> None:
    """A cut that has been made is not lost because it can't be measured."""
    try:
        report.comparison = comparison()
    except DistillError as error:
        report.warnings.append(f"The cut is not compared with its teacher: {error}")


def write_report(
    report: Pruned, job: PruneJob, teacher: Path, out: Path, home: Path, folder: Path
) -> None:
    """Writes into `folder`, which is to become `home`. The card has nothing of the user's text."""
    report.name, report.out, report.page = job.name, str(out), str(home / PAGE)
    report.command = shlex.join(["distill", "chat", "--target", str(out)])
    write_json(folder / REPORT, report.to_json(), private=job.is_private)
    pruned_page.write_page(report, job.name, folder / PAGE, private=job.is_private)
    header = {"base_model": hub_id(job.name), **read_licence(teacher).header()}
    pruned_page.write_card(report, job.name, header, folder / CARD, private=job.is_private)


def require_replaceable_report(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free or page.is_ours(folder / PAGE)):
        raise DistillError(f"{folder} exists and is not a report of ours. Choose another --out.")


def _write_rival(teacher: Path, most: float, path: Path) -> Quant | None:
    """Takes the largest quantisation that has at `most` so many bytes."""
    file = GGUFFile(teacher)
    whole = gguf_bytes(teacher)
    header = whole - sum(tensor.data.nbytes for tensor in file.tensors.values())
    parameters = file_summary(file).parameters
    try:
        for quant in sorted(QUANTS.values(), key=lambda quant: -quant.bytes_per_weight):
            is_hopeful = quant.bytes_per_weight * parameters <= min(most, 0.95 * whole)
            if is_hopeful and header + quantised_bytes(teacher, quant) <= most:
                quantise(teacher, path, quant)
                return quant
    except DistillError as error:
        note(f"It is not compared with a smaller quantisation: {str(error).partition('. Try')[0]}.")
    return None
