"""Fine-tunes a SmolLM2 to answer as Python's docstrings do, and trains its draft alongside.

Usage: python examples/cotrain.py OUT [STEPS] [TARGET]

Then:  distill eval --target OUT/target --draft OUT/draft --draft smollm2-135m \\
           --prompts OUT/held-out.txt
"""

import importlib
import inspect
import random
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from distill import DraftCallback

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = (
    "os os.path math statistics itertools functools shutil random textwrap heapq operator base64 "
    "inspect logging calendar tempfile threading socket codecs gc ast dis pkgutil mimetypes"
)
HELD_OUT = 26


def questions() -> list[tuple[str, str]]:
    found = {}
    for module in MODULES.split():
        for name, value in sorted(vars(importlib.import_module(module)).items()):
            text = inspect.getdoc(value) if inspect.isroutine(value) and name[0] != "_" else None
            if text and 60 < len(text) < 400:
                found[text] = f"What does Python's {module}.{name} do?"
    pairs = [(question, answer) for answer, question in found.items()]
    random.Random(0).shuffle(pairs)
    return pairs


def encode(tokenizer: transformers.PreTrainedTokenizerBase, question: str, answer: str) -> dict:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    given, written = tokenizer([prompt, answer + tokenizer.eos_token]).input_ids
    return {"input_ids": given + written, "labels": [-100] * len(given) + written}


def main(out: Path, steps: int, target: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    pairs = questions()
    callback = DraftCallback(DRAFT)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            out,
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            save_steps=20,
            save_total_limit=1,
        ),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[encode(tokenizer, *pair) for pair in pairs[HELD_OUT:]],
        processing_class=tokenizer,
        callbacks=[callback],  # the only line that co-training adds
    )
    out.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    print(f"Training took {time.monotonic() - began:.0f}s, {callback.seconds:.0f}s for the draft.")
    trainer.save_model(out / "target")
    # With this card, `distill run` finds the heads that were published for the base.
    (out / "target/README.md").write_text(f"---\nbase_model: {target}\n---\n")
    (out / "asked.txt").write_text("".join(f"{asked}\n" for asked, _ in pairs[HELD_OUT:]))
    (out / "held-out.txt").write_text("".join(f"{asked}\n" for asked, _ in pairs[:HELD_OUT]))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, count, name = sys.argv[1:] + ["40", TARGET][len(sys.argv) - 2 :]
    main(Path(folder), int(count), name)
