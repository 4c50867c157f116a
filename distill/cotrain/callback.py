"""Co-trains under `transformers.Trainer`."""

import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from distill.cotrain.cotrainer import CoTrainer, require_replaceable
from distill.util.progress import note

_FOLDER = "draft"


class DraftCallback(TrainerCallback):  # type: ignore[misc]
    """Trains `draft` beside the Trainer's model, as `CoTrainer` does.

    Its state is saved in each checkpoint, and it ends in `out`: by default `draft/` in the
    Trainer's output folder. `seconds` is the time that it added. With several processes, the first
    trains the draft on its own batches.
    """

    def __init__(
        self, draft: str | os.PathLike[str], out: str | os.PathLike[str] | None = None
    ) -> None:
        self.seconds = 0.0
        self._draft = draft
        self._out = out
        self._cotrainer: CoTrainer | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._cotrainer:  # an earlier run broke off
            self._cotrainer.close()
        if not state.is_world_process_zero:
            return
        require_replaceable(self._end(args))
        tokenizer = given.get("processing_class")
        steps = state.max_steps
        self._cotrainer = CoTrainer(given["model"], self._draft, tokenizer=tokenizer, steps=steps)
        if not state.global_step:
            return
        named = args.resume_from_checkpoint
        saved = Path(named, _FOLDER) if isinstance(named, str) else _checkpoint(args, state)
        if saved.exists():
            self._cotrainer.load_state(saved)
        else:
            note(f"warning: there is no {saved}, so the draft starts afresh.")

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._cotrainer:
            self._cotrainer.step()
            self.seconds = self._cotrainer.seconds

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._cotrainer:
            self._cotrainer.save_state(_checkpoint(args, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._cotrainer:
            self._cotrainer.save_draft(self._end(args))
            self._cotrainer.close()
            self._cotrainer = None

    def _end(self, args: Any) -> Path:
        return Path(self._out or Path(args.output_dir, _FOLDER))


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _FOLDER)
