"""This is a whole method that the product knows nothing of: a head with one linear map."""

from copy import copy

import numpy as np
import torch

from distill.decode.drafters import Drafter
from distill.families.family import GGUF_COMMON, Capabilities, Family
from distill.families.shape import DRAFT_IDS, HeadShape
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.contexts.passes import ready
from distill.methods.head import HeadMethod, draft_vocab
from distill.models.weights import Weights
from distill.train.head import HeadLearner
from distill.train.learner import Guesses
from distill.train.recipe import Recipe


class ToyShape(HeadShape):
    def block_tensors(self):
        return {"up.weight": (self.hidden, self.hidden)}

    def outer_tensors(self):
        rows = {"embed.weight": self.vocab, "head.weight": self.draft_vocab}
        return {name: (count, self.hidden) for name, count in rows.items()}


def toy_shape(hidden_size, vocab_size, draft_vocab_size, depth, **others):
    sizes = dict.fromkeys(("layers", "heads", "kv_heads", "head_size", "ffn"), 1)
    sizes |= {"hidden": hidden_size, "vocab": vocab_size, "draft_vocab": draft_vocab_size}
    reads = {"target_hidden": hidden_size, "target_layers": (depth,)}
    return ToyShape(**sizes, **reads, context=512, norm_eps=1e-6, tied=False)


FAMILY = Family(
    name="toy",
    model_types=(),
    read_config=lambda config: toy_shape(**config),
    write_config=lambda shape: {
        "model_type": "toy",
        "hidden_size": shape.hidden,
        "vocab_size": shape.vocab,
        "draft_vocab_size": shape.draft_vocab,
        "depth": shape.target_layers[0],
    },
    hf_modules=lambda shape: GGUF_COMMON,
    gguf_modules=lambda shape: GGUF_COMMON,
    capabilities=Capabilities(loads=False),
)


class ToyLearner(HeadLearner):
    def __init__(self, weights, device):
        super().__init__(weights, device)
        self.trained = {"0.up.weight": self.tensors["0.up.weight"].requires_grad_()}

    def guesses(self, batch, rng):
        slots = np.arange(len(batch.positions))
        slots = slots[batch.followed(slots, 1)]
        states = torch.tensor(batch.field("features")[slots]).float()
        embedded = self.tensors["embed.weight"][batch.field("token")[slots + 1]]
        yield Guesses(states @ self.tensors["0.up.weight"].T + embedded, slots + 1)


class ToyDraft(Drafter):
    """It is both the loaded file and its drafter."""

    step_bytes = 1000

    def __init__(self, path):
        self.name, self.file = str(path), GGUFFile(path)

    def reading(self, target):
        self.target, self.layers = target, [target.context.taps.final]
        target.context.taps.watch(self.layers)
        names = ("blk.0.ffn_up.weight", "token_embd.weight", "output.weight")
        self.up, self.embed, self.head = (self.file.tensors[name].floats() for name in names)
        return self

    def logits(self, context):
        known = max(min(len(self.target.tokens), len(context) - 1), 1)
        (state,) = self.target.states.at(self.layers, known - 1, known)
        logits = np.full(len(self.embed), -np.inf, np.float32)
        ids = self.file.tensors[DRAFT_IDS].data.view("<i8")
        logits[ids] = self.head @ (self.up @ state + self.embed[context[-1]])
        return logits

    def guess(self, context, sampler):
        return ready(sampler.guess(self.logits(context)))

    def distributions(self, context, rows, sampler):
        ends = range(len(context) - rows + 1, len(context) + 1)
        return sampler.probs(np.array([self.logits(context[:end]) for end in ends]))


class Toy(HeadMethod):
    name = "toy"
    title = "a toy head"
    family = FAMILY
    recipe = Recipe(1e-2)
    passes = 3

    def shape(self, teacher):
        return toy_shape(teacher.hidden, teacher.vocab, draft_vocab(teacher), teacher.layers)

    def forecast(self, candidate, teacher, text):
        return 0.99

    def first_weights(self, shape, draft_ids, materials):
        table = materials.teacher.read("embed.weight")
        start = {"embed.weight": 0 * table, "head.weight": table[draft_ids]}
        return (start | {"0.up.weight": 2 * np.eye(shape.hidden, dtype=np.float32)}).__getitem__

    def learner(self, folder, device, frozen_layers):
        return ToyLearner(Weights(folder, head=FAMILY), device)

    def load(self, path, gpu_layers):
        return ToyDraft(path)

    def drafters(self, draft, targets, threads):
        return [copy(draft).reading(target) for target in targets]
