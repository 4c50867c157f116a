"""A multi-token head is trained with its model, so we only run it."""

from dataclasses import dataclass
from pathlib import Path

from distill.decode.drafters import Drafter
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.head import open_head, weights_of
from distill.llamacpp.contexts.states import NEXTN, Outline, outline_of
from distill.llamacpp.model import ASSISTANT, is_mtp_head, load_draft
from distill.methods.head import Draft, HeadKind
from distill.methods.mtp.assistant import AssistantDrafter, require_same_attention
from distill.methods.mtp.drafter import MtpDrafter, own_head, target_mismatches
from distill.util.errors import DistillError, WrongTarget


@dataclass
class OwnHead:
    """This head lies in the target's file, and is loaded with it."""

    name: str
    file: GGUFFile

    @property
    def step_bytes(self) -> int:
        return self.file.step_bytes


class Mtp(HeadKind):
    name = "mtp"
    title = "a multi-token head"
    spec_type = "draft-mtp"

    def holds(self, file: GGUFFile) -> bool:
        return is_mtp_head(file)

    def load(self, path: Path, gpu_layers: int) -> Model:
        return load_draft(path, gpu_layers, mtp=True)

    def own(self, target: Model) -> OwnHead:
        if not (target.mtp and (file := own_head(target.file))):
            raise DistillError(
                f"{target.name} was loaded without its multi-token head. "
                'Make a new Llama with draft_model="mtp".'
            )
        return OwnHead(self.name, file)

    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        target = targets[0].context
        head = draft if isinstance(draft, Model) else weights_of(target)
        if problems := target_mismatches(head.file, outline_of(target.model.file)):
            raise WrongTarget(target.model.name, head.name, problems)
        if head.file.architecture != ASSISTANT:
            # Several heads write to the same cells in turn, so no other slot may come between.
            apart = head.setting("nextn_predict_layers") > 1
            slots = open_head(head, target, threads, [NEXTN], multi_token=True, apart=apart)
            return list(map(MtpDrafter, slots, targets))
        require_same_attention(head, target.model)
        slots = open_head(
            head, target, threads, [NEXTN], rows=1, multi_token=True, shares_cache=True
        )
        return list(map(AssistantDrafter, slots, targets))

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return target_mismatches(head, target)
