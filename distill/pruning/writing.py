"""Writes a cut as a transformers folder, as like its teacher's as it can be."""

from pathlib import Path

from distill.compute.block import Source
from distill.export.student import student_config, student_tensors, write_folder
from distill.families.family import Config
from distill.formats.gguf_writer import LazyTensor
from distill.llamacpp import Model
from distill.models.weights import Weights
from distill.pruning.needs import DTYPES, written_type
from distill.pruning.students import Shortened
from distill.util.files import read_json


def write_cut(folder: Path, teacher: Weights, student: Source, tokenizer: Model) -> None:
    kind = written_type(teacher)
    family = teacher.family
    tensors = student_tensors(family, student.shape, student.read, kind)
    config = student_config(family, student.shape, tokenizer) | {"dtype": DTYPES[kind]}
    if isinstance(student, Shortened) and not teacher.gguf:
        config = _own_config(student) or config
        for stored in family.hf_tensors(student.shape):
            originals = [name for part in stored.parts if (name := student.original(part))]
            if len(originals) == len(stored.parts):
                tensor = teacher.stored(originals[0])
                tensors[stored.name] = LazyTensor(tensor.dims, tensor.type, tensor.copy)
    write_folder(folder, tensors, config, tokenizer, teacher.path)


def _own_config(student: Shortened) -> Config | None:
    """Edits the teacher's, unless that describes more than a language model."""
    config = read_json(student.teacher.path / "config.json")
    if "text_config" in config:
        return None
    config |= {key: len(student.kept) for key in ("num_hidden_layers", "n_layer") if key in config}
    config["tie_word_embeddings"] = student.shape.tied  # The weights may belie the teacher's.
    for key in ("layer_types", "no_rope_layers"):
        if config.get(key):
            config[key] = [config[key][layer] for layer in student.kept]
    if student.shape.has_free_pattern:
        config["layer_types"] = student.teacher.family.write_config(student.shape)["layer_types"]
    return config
