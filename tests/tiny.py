"""Tiny random models, made by transformers and tokenizers alone."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf import GGUFValue, GGUFValueType
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import write_gguf
from distill.formats.samples import ROW, Role
from distill.llamacpp import Model, open_slot
from distill.llamacpp.layers.cutting import lazy_tensors
from distill.pruning import cut as cutting

VOCAB = 512
TEXT = Path(__file__).with_suffix(".txt").read_text()  # Stored runs have its tokenizer.
FOREIGN_TEXT = TEXT[:2500] + TEXT[::-1][:1500] + " 1984 日本語 naïve" * 9
TOKENS = np.random.default_rng(0).integers(5, VOCAB, 48).tolist()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_LLAMA = _COMMON | {"num_key_value_heads": 2, "intermediate_size": 256}
_SCALED = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_DENSE_GRANITE_4 = {
    "layer_types": ["attention"] * 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
}
_QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GEMMA = _LLAMA | {
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
_SERIAL_NEOX = {"intermediate_size": 256, "use_parallel_residual": False, "rotary_pct": 1.0}
CONFIGS = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3, "head_dim": 64}),
    "llama-biased": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen2-yarn": ("qwen2", _LLAMA | {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 64}),
    "qwen3-moe": ("qwen3_moe", _LLAMA | _QWEN3_MOE | {"head_dim": 64, "norm_topk_prob": True}),
    "smollm3": ("smollm3", _LLAMA | {"pad_token_id": None}),
    "granite": ("granite", _GRANITE),
    "granite-moe": (
        "granitemoe",
        _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    ),
    "granite4": ("granitemoehybrid", _GRANITE | _DENSE_GRANITE_4),
    "gemma3": ("gemma3_text", _GEMMA),
    "falcon-7b": ("falcon", _COMMON | {"multi_query": True}),
    "falcon-40b": ("falcon", _COMMON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "pythia": ("gpt_neox", _COMMON | {"intermediate_size": 256}),
    "neox-serial": ("gpt_neox", _COMMON | _SERIAL_NEOX),
    "gpt2": ("gpt2", {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 512}),
}


@cache
def _tokenizer(foreign=False):
    """The foreign one has other ids, other merges and other special tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|pad|>" if foreign else "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([FOREIGN_TEXT if foreign else TEXT], trainer)
    return tokenizer


def make(
    folder, kind="llama", seed=0, template=CHATML, dtype=torch.float32, foreign=False, **changes
):
    model_type, options = CONFIGS[kind]
    options = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 2} | options | changes
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **options)
    )
    # Large enough weights, and uneven norms and biases, so that no mix-up goes unnoticed.
    for name, weight in model.named_parameters():
        mean = float(weight.dim() == 1 and name.endswith("weight"))
        weight.data.normal_(mean, 0.08 if weight.dim() > 1 else 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="1MB")
    return save_tokenizer(folder, template, foreign)


def save_tokenizer(folder, template=CHATML, foreign=False):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(foreign),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>" if template else "<|endoftext|>",
        chat_template=template,
    ).save_pretrained(folder)
    return folder


def tuned(base, folder, **settings):
    """Saves a LoRA adapter."""
    import peft  # It takes seconds.

    config = peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def samples(count=8, length=96, seed=0):
    """Random text, without a teacher's distribution."""
    rng, made = np.random.default_rng(seed), []
    for _ in range(count):
        made.append(np.zeros(length, ROW))
        made[-1]["token"], made[-1]["role"] = rng.integers(5, VOCAB, length), Role.ANSWER
    return made


def cut(teacher, shape, scratch, count=8, **options):
    held_out = samples(2, seed=1)
    return cutting.cut(
        cutting.Request(
            teacher, shape, samples(count), held_out, torch.device("cpu"), scratch, **options
        )
    )


def transformers_logits(folder, tokens=TOKENS):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def llamacpp_logits(path, tokens=TOKENS):
    return open_slot(Model(path), 512, 1).feed(tokens, len(tokens)).copy()


def error(logits, expected):
    """Relative to the spread of the expected logits."""
    return float(np.sqrt(np.mean((logits - expected) ** 2)) / expected.std())


def with_keys(source, path, values):
    """Copies a GGUF, with these whole numbers or texts added to its metadata."""
    file = GGUFFile(source)
    added = {key: GGUFValue(x, GGUFValueType.get_type(x)) for key, x in values.items()}
    write_gguf(path, file.architecture, file.metadata | added, lazy_tensors(file.tensors))
    return path
