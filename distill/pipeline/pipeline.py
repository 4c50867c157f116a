"""The pipeline runs the stages in order, shares out the budget, and redoes what is stale."""

from distill.compute.device import release_memory
from distill.formats.report import Report, Unfinished
from distill.formats.run import StageResult
from distill.formats.rundir import DRAFT, FASTEST, RunDir
from distill.models.fingerprint import model_fingerprint
from distill.models.weights import is_whole
from distill.pipeline.evaluate import eval_inputs, evaluate, publish, rival_sources
from distill.pipeline.export import export
from distill.pipeline.generate import convert_target, generate, mend_cache
from distill.pipeline.initialise import initialise
from distill.pipeline.job import Job
from distill.pipeline.recordings import with_recordings_checked
from distill.pipeline.reusing import require_reusable
from distill.pipeline.train import round_start, train
from distill.util.budget import Allowance, measuring_seconds
from distill.util.errors import DistillError
from distill.util.progress import note
from distill.util.units import show_duration


class Pipeline:
    def __init__(self, job: Job, run: RunDir) -> None:
        self._job = job
        self._config = job.config
        self._run = run

    def run(self) -> Report | Unfinished:
        if not self._run.state.stages.generate:
            require_reusable(self._job)
        self._convert_target()
        if "eval" in self._config.stages:
            rival_sources(self._job)  # One that can't be converted should fail early.
        self._forget_what_is_stale()
        if not self._run.state.stages.export:
            self._job = with_recordings_checked(self._job)
            mend_cache(self._job, self._run)
        for stage in self._config.stages:
            title = self._job.candidate.method.title_of(stage)
            if stage in self._run.state.stages.done:
                note(f"{title}: done earlier")
                continue
            if self._config.seconds:
                left = show_duration(max(self._seconds_until(1), 0))
                note(f"{title}: starting, {left} of the budget left")
            self._run.finish(stage, self._do(stage))
            release_memory()
        report = publish(self._job, self._run.state)
        self._run.save_state()
        return report

    def _do(self, stage: str) -> StageResult:
        job = self._job
        match stage:
            case "generate":
                share = job.plan.generate_until or job.candidate.method.generate_until
                seconds = self._seconds_until(share)
                allowance = Allowance(seconds, self._config.tokens, self._run.save)
                return generate(job, allowance)
            case "prune":
                return initialise(job)
            case "train":
                kept = self._measuring_seconds + job.plan.rounding_share * self._budget
                return train(job, self._run, lambda: self._seconds_until(1) - kept)
            case "export":
                self._run.state.own_inputs["student"] = self._fingerprint("student")
                return export(
                    job, self._run.state, self._seconds_until(1) - self._measuring_seconds
                )
            case _:
                return evaluate(
                    job, self._run.state, self._config.seconds and self._seconds_until(1)
                )

    def _convert_target(self) -> None:
        target = self._job.target
        if not is_whole(target):
            self._run.state.own_inputs.pop(target.name, None)
        convert_target(self._job)
        if self._job.config.converts and self._was_edited(target.name):
            raise DistillError(
                f"{target} is not the teacher as this run converted it. Move it away, and it is "
                "made again. To make a draft for that file, give it as --target with another --out."
            )

    def _fingerprint(self, name: str) -> str:
        return model_fingerprint(self._run.folder / name)

    def _was_edited(self, name: str) -> bool:
        """A file that is lost or cut short is not an edit."""
        whole = is_whole(self._run.folder / name, self._job.candidate.method.family)
        return whole and self._run.has_changed(name, self._fingerprint(name))

    def _forget_what_is_stale(self) -> None:
        """A stage is done again if what it made is needed and lost, or its inputs have changed."""
        state = self._run.state
        folder = self._run.folder
        head = self._job.candidate.method.family
        if state.stages.export and state.stages.export.fastest and not is_whole(folder / FASTEST):
            self._run.forget("export")
        if state.stages.export and self._was_edited("student"):
            note(f"{folder / 'student'} has changed, so it is exported again.")
            self._run.forget("export")
        if self._was_exported_elsewhere():
            note("The draft's quantisation was chosen on another machine, so it is chosen again.")
            self._run.forget("export")
        for stage, made in (("export", DRAFT), ("train", "student"), ("prune", "untrained")):
            if stage in state.stages.done and is_whole(folder / made, head):
                break
            if stage == "prune" and state.rounds:  # A later round goes on from the student.
                if is_whole(folder / "student", head) or is_whole(round_start(self._run), head):
                    break
                raise DistillError(f"{folder} has lost its student. Choose another --out.")
            self._run.forget(stage)
        if state.stages.train and not state.rounds and self._was_edited("untrained"):
            raise DistillError(
                f"{folder / 'untrained'} has changed since the student was trained from it. Move "
                f"it away to keep the student, or move student/ and {DRAFT} away to train again."
            )
        if not self._is_measured():
            self._run.forget("eval")
        self._run.save()

    def _was_exported_elsewhere(self) -> bool:
        exported, config = self._run.state.stages.export, self._config
        if not (exported and exported.machine and "eval" in config.stages):
            return False
        student = self._run.folder / "student"
        can = self._job.cache().shards and is_whole(student, self._job.candidate.method.family)
        return bool(can) and exported.machine != config.placement.machine()

    def _is_measured(self) -> bool:
        stages = self._run.state.stages
        if not (stages.eval and stages.export and (self._run.folder / "report.json").exists()):
            return False
        asked = "eval" in self._config.stages
        return not asked or stages.eval.inputs == eval_inputs(self._job, self._run.state)

    @property
    def _budget(self) -> float:
        """A run that was given more shares out only the addition."""
        return (self._config.seconds or 0) - self._run.state.earlier_seconds

    @property
    def _measuring_seconds(self) -> float:
        step = 1 / self._job.plan.machine.plain_tokens_per_second
        return measuring_seconds(self._budget, step, is_slow=self._config.measures_more)

    def _seconds_until(self, share: float) -> float:
        return self._run.state.earlier_seconds + share * self._budget - self._run.seconds
