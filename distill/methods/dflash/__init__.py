"""DFlash and DSpark drafts take far more training than a run has, so we only run them."""

import re
from pathlib import Path

from distill.decode.drafters.block import BlockDrafter
from distill.families.family import Config, Family
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Context, Model
from distill.llamacpp.dflash import DFlashContext, target_mismatches
from distill.llamacpp.model import load_draft
from distill.llamacpp.states import Outline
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

    def drafter(self, draft: Draft, target: Context, threads: int) -> BlockDrafter:
        assert isinstance(draft, Model)
        return BlockDrafter(DFlashContext(draft, target, threads))

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return target_mismatches(head, target)
