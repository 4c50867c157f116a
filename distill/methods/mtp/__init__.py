"""A multi-token head is trained with its model, so we only run it."""

from dataclasses import dataclass
from pathlib import Path

from distill.decode.drafters import NeuralDrafter
from distill.decode.drafters.assistant import AssistantDrafter
from distill.decode.drafters.pairs import PairDrafter
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Context, Model, mtp
from distill.llamacpp.model import ASSISTANT, is_mtp_head, load_draft
from distill.llamacpp.states import Outline
from distill.methods.head import Draft, HeadKind
from distill.util.errors import DistillError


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
        if not (target.mtp and (file := mtp.own_head(target.file))):
            raise DistillError(
                f"{target.name} was loaded without its multi-token head. "
                'Make a new Llama with draft_model="mtp".'
            )
        return OwnHead(self.name, file)

    def drafter(self, draft: Draft, target: Context, threads: int) -> NeuralDrafter:
        head = draft if isinstance(draft, Model) else mtp.weights_of(target)
        if head.file.architecture == ASSISTANT:
            return AssistantDrafter(mtp.AssistantContext(head, target, threads))
        return PairDrafter(mtp.MtpContext(head, target, threads))

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return mtp.target_mismatches(head, target)
