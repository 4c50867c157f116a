"""DFlash and DSpark drafts take far more training than a run has, so we only run them."""

import re
from pathlib import Path

from distill.decode.drafters import Drafter
from distill.families.family import Config, Family
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.states import Outline
from distill.llamacpp.model import load_draft
from distill.methods.dflash.drafter import drafters, target_mismatches
from distill.methods.head import Draft, HeadKind
from distill.models.locating import how_to_convert
from distill.util.errors import Unsupported


class DFlash(HeadKind):
    name = "dflash"
    title = "a DFlash draft"
    spec_type = "draft-dflash"  # llama-server tells the variants apart by their tensors.

    def recognises(self, config: Config) -> bool:
        return bool(re.search("DFlash|DSpark", str(config.get("architectures"))))

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        fix = how_to_convert(str(folder), head=True)
        raise Unsupported(f"{folder} holds {self.title}, which we can't convert. {fix}")

    def load(self, path: Path, gpu_layers: int) -> Model:
        return load_draft(path, gpu_layers)

    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        assert isinstance(draft, Model)
        return drafters(draft, targets, threads)

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return target_mismatches(head, target)
