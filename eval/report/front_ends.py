"""Gives the steps that put a draft to work in other programs, and says which have been run."""

import shlex
from pathlib import Path

from distill.engine.drafts import MODEL, MTP
from distill.formats.report import DraftReport, Report
from distill.formats.rundir import DRAFT, SHARE

_NOT_RUN = "These steps follow {}, and have not been run."


def steps(draft: DraftReport, file: str) -> dict[str, list[str]]:
    """Gives lines by program, for the draft as this `file`. One to paste starts with two spaces."""
    if "llama-server" not in draft.commands:
        return {}
    words = shlex.split(draft.commands["llama-server"])
    words[words.index("-md") + 1] = file
    target, length = (words[words.index(flag) + 1] for flag in ("-m", "--spec-draft-n-max"))
    stock = [f"  {shlex.join(words)}", "Our tests run this kind of draft there."]
    if (estimate := draft.llama_server_estimate or 1) < 1:
        stock.append(f"On this machine it is likely to be slower than no draft: {estimate:.2f}x.")
    found = {
        "llama-server": stock,
        "LM Studio": ["Its documentation covers only plain draft models, and this is a head."],
        "Ollama": ["It runs only block drafts and multi-token heads, and this is neither."],
    }
    if draft.kind == MODEL:
        found["LM Studio"] = [
            f"  {shlex.join(['lms', 'import', '--copy', file])}",
            "Load the target, and choose this as the Draft Model under Speculative Decoding.",
            _NOT_RUN.format("its documentation"),
        ]
    if draft.kind in ("dflash", MTP):
        found["Ollama"] = [
            "Save these three lines as Modelfile, and run: ollama create NAME",
            f"  FROM {_as_path(target)}",
            f"  DRAFT {_as_path(file)}",
            f"  PARAMETER draft_num_predict {length}",
            _NOT_RUN.format("its documentation and its source"),
        ]
    return found


def _as_path(name: str) -> str:
    return f'"{name}"' if " " in name else name


def of_run(report: Report) -> dict[str, list[str]]:
    if not (run := report.run):
        return {}
    file = Path(run.folder, SHARE, run.shared) if run.shared else Path(run.folder, DRAFT)
    return steps(report.drafts[0], str(file))
