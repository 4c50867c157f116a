"""Lets a run go on under a later release, where that takes its inputs as well as its records."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from distill.data.prompts import Encoder
from distill.data.split import Data
from distill.engine.drafts import LOOKUP, SELF
from distill.eval.report.card import adopt_card
from distill.formats.report import Report
from distill.formats.run import WHOLE_HASHES, RunState
from distill.formats.rundir import run_text
from distill.llamacpp.devices.offload import Offload
from distill.models.fingerprint import sampled_fingerprint
from distill.models.hub import hub_id
from distill.pipeline.evaluate import eval_inputs, licences, own_files, stored_report
from distill.pipeline.job import Job
from distill.templates.template import Messages, Template
from distill.util.errors import Damaged, DistillError
from distill.util.files import cache_home, read_json
from distill.util.privacy import make_private
from distill.util.progress import note

_FIRST_SAMPLES = 64
_PIECE = 24  # characters
_SHORTEST_LINE = 6


def upgrade(job: Job, stored: RunState, new: RunState) -> None:
    """Gives `stored` the `new` fingerprint of each input that it recognises."""
    is_old = stored.format < WHOLE_HASHES
    was = stored.fingerprints
    for name, path in job.models.items() if is_old else ():
        if path and getattr(was, name) == sampled_fingerprint(path):
            setattr(was, name, getattr(new.fingerprints, name))
    if was.model_copy(update={"data": new.fingerprints.data}) != new.fingerprints:
        return  # It will be refused.
    if was.data != new.fingerprints.data:
        same_files = new.sources is not None and stored.sources == new.sources
        if not (same_files or (is_old and _seems_the_same_data(job, stored))):
            return
        was.data = new.fingerprints.data
        note(
            "This release reads --data otherwise than the one that started the run. The run keeps "
            "the text that it has, and is measured on --prompts or on the built-in prompts."
        )
    if is_old:
        _adopt_report(job, stored)
        if job.sources.data:  # It may hold a copy of the draft.
            make_private(cache_home() / "trimmed")


def _seems_the_same_data(job: Job, stored: RunState) -> bool:
    """An old run kept no hash of its files. They must be no newer than it, and hold its prompts."""
    index = job.config.folder / "run.json"
    if not len(job.data.training) or stored.fingerprints.data == Data([]).fingerprint:
        return False
    first = []
    with suppress(Damaged):
        first = list(run_text(job.config.folder).samples()[:_FIRST_SAMPLES])
    if first:
        tokenizer = job.tokenizer()
        given = (sample["token"][: (sample["role"] > 0).argmax() + 1] for sample in first)
        text = "\n".join(tokenizer.text(tokens.tolist()) for tokens in given)
        recorded = (row for own in job.data.recordings for row in own.newest_first())
        rows = recorded if job.data.recordings else job.data.training  # Recorded text comes first.
        if not _quotes_any(text, (row.messages for row in rows)):
            return False
    if job.sources.modified_after(index):
        raise DistillError(
            f"{index.parent} seems to have been started with another data: your files are newer "
            f"than the run. Choose another --out. If they were only copied, first do: touch {index}"
        )
    return True


def _quotes_any(text: str, chats: Iterator[Messages]) -> bool:
    """A line also counts without its accents, since its encoding may have been misread."""
    text = f"{text}\n{_ascii(text)}"
    pieces = {text[at : at + _PIECE] for at in range(len(text))}
    for messages in chats:
        turns = (message["content"] for message in messages if message["role"] == "user")
        for line in (line.strip() for turn in turns for line in turn.splitlines()):
            for form in {line, _ascii(line)}:
                if _SHORTEST_LINE <= len(form) < _PIECE and form in text:
                    return True
                if any(form[at : at + _PIECE] in pieces for at in range(len(form) - _PIECE + 1)):
                    return True
    return False


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()


def _adopt_report(job: Job, stored: RunState) -> None:
    """An old run's note of what it was measured on can't be compared, so its report is asked."""
    folder = job.config.folder
    with suppress(OSError, ValueError):  # The first releases summed a run up otherwise.
        whole = Report.model_validate(read_json(folder / "report.json"))
        if whole.run:
            adopt_card(folder / "README.md", whole, *licences(job))
    with suppress(OSError, DistillError):
        if stored.stages.eval and _is_measured_alike(job, stored, folder / "report.json"):
            stored.stages.eval.inputs = eval_inputs(job, stored)


def _is_measured_alike(job: Job, stored: RunState, path: Path) -> bool:
    """A report says too little about a rival that is a file, or about a partial offload."""
    report = stored_report(path)
    placement = job.config.placement
    how = job.eval_config
    encode = Encoder(Template(job.tokenizer(), how.thinking), how.context)
    measured = job.prompts[: report.prompts] if job.config.seconds else job.prompts
    most_tokens = min(how.max_tokens, report.max_tokens) if job.config.seconds else how.max_tokens
    commands = " ".join(report.drafts[0].commands.values())
    return (
        [draft.name for draft in report.drafts] == [*own_files(stored), *job.rivals]
        and all(rival in (LOOKUP, SELF) or hub_id(rival) for rival in job.rivals)
        and placement.wanted == Offload(-1 if report.machine.gpu_layers else 0)
        and not ("--cache-type" in commands or "--n-cpu-moe" in commands)
        and (report.machine.threads, report.max_tokens) == (placement.threads, most_tokens)
        and report.prompts == len(measured)
        and report.plain.prompt_tokens == sum(len(encode(prompt)) for prompt in measured)
        and not job.sources.modified_after(path)
    )
