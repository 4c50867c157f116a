"""Tiny models of architectures that we only run, made by transformers and llama.cpp's converter.

Each writes only a few tokens, so that even a random draft is often right, and a wrong one shows.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, write_gguf
from tests import tiny

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
LIVE = [300, 340, 380, 420]
WIDTH = 128

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "vocab_size": tiny.VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_GEMMA4 = {
    "global_head_dim": 64,
    "sliding_window": 24,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "tie_word_embeddings": True,
}
TARGETS = {
    "qwen3": ("qwen3", {"num_hidden_layers": 6}),
    "qwen35": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "full_attention_interval": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.25,
                "mrope_section": [3, 3, 2],
            },
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "block_auto_adjust_ff_dim": False,
            "block_ff_dim": 256,
            "tie_word_embeddings": True,
        },
    ),
    "granitehybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 4,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "attention_multiplier": 0.2,
        },
    ),
    "mamba": ("mamba", {"tie_word_embeddings": True}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "grouped": (
        "dots1",
        {
            **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2},
            **{"moe_intermediate_size": 32, "n_shared_experts": 1, "first_k_dense_replace": 1},
            "num_key_value_heads": 4,
            "scoring_func": "sigmoid",
            "layer_types": ["full_attention"] * 4,
        },
    ),
}

# The converter knows a pre-tokenizer only by its hash, and expects Gemma's own tokenizer.
_CONVERT = """
import json, runpy, sys
source = sys.argv[1]
sys.path[:0] = [source, f"{source}/gguf-py"]
from conversion import base, gemma, qwen
base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
for arguments in json.loads(sys.argv[2]):
    qwen.Qwen3_5TextModel.mtp_only = False
    sys.argv = ["convert", *arguments, "--outtype", "f32"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""


def make_all(root):
    """Leaves a folder NAME and a file NAME.gguf in `root`, for each target and each draft."""
    torch.manual_seed(0)
    jobs = {}
    for name, (model_type, options) in TARGETS.items():
        # Other weights for the heads would have near-ties, which llama-server rounds its own way.
        with torch.random.fork_rng(enabled=name == "grouped"):
            _save(_random(model_type, options), root / name)
        jobs[name] = []
    _add_mtp(root / "qwen35")
    # transformers renames these, and the converter knows only the published names.
    tiny.edit(root / "granitehybrid/config.json", layer_types=["mamba", "attention"] * 2)
    for kind in ("smollm3", "granite", "granite-moe", "qwen3-moe", "gemma3"):
        tiny.make(root / kind, kind)
        jobs[kind] = []
    tiny.edit(root / "gemma3/config.json", query_pre_attn_scalar=64)  # The converter ignores it.
    _save(_assistant(), root / "assistant")
    jobs["assistant"] = []
    for name, (make, target) in DRAFTS.items():
        (folder := root / name).mkdir()
        config, tensors = make()
        (folder / "config.json").write_text(json.dumps(config))
        save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
        jobs[name] = ["--target-model-dir", root / target]
    calls = [[root / n, *flags, "--outfile", root / f"{n}.gguf"] for n, flags in jobs.items()]
    (root / "apart").mkdir()
    for flag, name in (("--mtp", "mtp-qwen35"), ("--no-mtp", "qwen35")):
        calls.append([root / "qwen35", flag, "--outfile", root / "apart" / f"{name}.gguf"])
    command = [
        sys.executable,
        "-c",
        _CONVERT,
        Path(SOURCE).resolve(),
        json.dumps(calls, default=str),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    _with_three_heads(GGUFFile(root / "qwen3.gguf"), root / "mimo2.gguf")
    return root


def _noise(*dims):
    return 0.08 * torch.randn(*dims)


def _head(width=WIDTH):
    """The rows come in opposite pairs, so one of them always wins."""
    head = 0.01 * torch.randn(tiny.VOCAB, width)
    head[LIVE[::2]] = 5 * _noise(len(LIVE) // 2, width)
    head[LIVE[1::2]] = -head[LIVE[::2]]
    return head


def _random(model_type, options):
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | options)
    return _shaken(transformers.AutoModelForCausalLM.from_config(config))


def _shaken(model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "A_log" not in name:
            weight.data.normal_(0, 0.3 if "conv" in name and weight.dim() > 2 else 0.12)
        elif "norm" in name:  # Uneven signs keep a tied model from repeating its last token.
            weight.data += torch.randn_like(weight) * (1 if "layers" not in name else 0.1)
    head = model.get_output_embeddings().weight
    head.data = _head(head.shape[1])
    return model


def _save(model, folder):
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)


def _add_mtp(folder):
    """transformers leaves these tensors out. Their block is shaped like the last one."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if "layers.3." in name:
            tensors[f"mtp.layers.0.{name.partition('layers.3.')[2]}"] = _noise(*tensor.shape)
    tensors["mtp.fc.weight"] = _noise(WIDTH, 2 * WIDTH)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = _noise(WIDTH)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit(folder / "config.json", mtp_num_hidden_layers=1)


def _with_three_heads(qwen3, path):
    """The converter takes only MiMo's published layout, so this recasts another model's blocks."""
    writer = gguf.GGUFWriter(path, "mimo2")
    writer.add_nextn_predict_layers(3)
    writer.add_sliding_window(24)
    writer.add_sliding_window_pattern([True, False] + [True] * 4)
    writer.add_expert_feed_forward_length(32)
    keys = {key.replace("qwen3.", "mimo2."): value for key, value in qwen3.metadata.items()}
    floats = {n: t.floats() for n, t in qwen3.tensors.items() if not re.search("[qk]_norm", n)}
    for block in (f"blk.{layer}" for layer in range(6)):
        parts = [floats.pop(f"{block}.attn_{name}.weight") for name in "qkv"]
        floats[f"{block}.attn_qkv.weight"] = np.concatenate(parts)
    for head in (f"blk.{layer}.nextn" for layer in (3, 4, 5)):
        floats[f"{head}.eh_proj.weight"] = _noise(WIDTH, 2 * WIDTH).numpy()
        floats |= {f"{head}.{x}norm.weight": 1 + _noise(WIDTH).numpy() for x in "eh"}
    tensors = {
        n: LazyTensor(x.shape, gguf.GGMLQuantizationType.F32, x.copy) for n, x in floats.items()
    }
    write_gguf(path, "mimo2", keys | writer.kv_data[0], tensors)


def _assistant():
    text = _SIZES | _GEMMA4 | {"hidden_size": 64, "model_type": "gemma4_text"}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH)
    return _shaken(transformers.Gemma4AssistantForCausalLM(config))


def _dflash(architecture="DFlashDraftModel", **settings):
    model = _random("qwen3", {"num_hidden_layers": 2})
    tensors = {n: t for n, t in model.model.state_dict().items() if "embed_tokens" not in n}
    tensors |= {"fc.weight": _noise(WIDTH, 2 * WIDTH), "hidden_norm.weight": 1 + _noise(WIDTH)}
    own = {"block_size": 6, "mask_token_id": 7, "target_layer_ids": [0, 2]} | settings
    return model.config.to_dict() | {"architectures": [architecture], "dflash_config": own}, tensors


def _dspark():
    config, tensors = _dflash("Qwen3DSparkModel")
    markov = {f"markov_head.markov_w{n}.weight": 6 * _noise(tiny.VOCAB, 16) for n in (1, 2)}
    return config, tensors | markov


def _trimmed_dspark():
    """This is speculators' layout, with its own tables, a window, and no guess at the anchor."""
    block, tensors = _dspark()
    del block["architectures"], block["dflash_config"]
    block |= {"use_sliding_window": True, "sliding_window": 8}
    block["layer_types"] = ["sliding_attention", "full_attention"]
    config = {
        "architectures": ["DSparkSpeculator"],
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 6,
        "mask_token_id": 7,
        "draft_vocab_size": 96,
        "transformer_layer_config": block,
    }
    own = {
        name: x
        for name, x in _eagle3_tensors("").items()
        if name in ("lm_head.weight", "d2t", "t2d")
    }
    return config, tensors | own | {
        "embed_tokens.weight": _noise(tiny.VOCAB, WIDTH),
        "markov_head.markov_w2.weight": 6 * _noise(96, 16),
        "confidence_head.proj.weight": _noise(1, WIDTH + 16),
        "confidence_head.proj.bias": _noise(1),
    }


def _scaled_dflash():
    return _dflash(input_embedding_scale=3.0, attention_value_scale=0.5, causal=True)


def _dflash2():
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16, "selector_top_k": 4}
    config, tensors = _dflash("DFlash2DraftModel", **sizes)
    for name in ("predecessor", "successor"):
        tensors[f"candidate_selector.{name}_codebook"] = 8 * _noise(tiny.VOCAB, 16)
    tensors["candidate_selector.hidden_projection.weight"] = _noise(16, WIDTH)
    for conv in (f"layers.{n}.{part}_conv" for n in (0, 1) for part in ("attention", "mlp")):
        tensors[f"{conv}.base_kernel"] = 0.5 + _noise(2, 2, WIDTH)
        tensors[f"{conv}.kernel_projection.weight"] = 0.1 * _noise(4 * WIDTH // 16, WIDTH)
    return config, tensors


def _eagle3_tensors(block):
    layer = _random("llama", {"num_hidden_layers": 1}).model.layers[0].state_dict()
    for name in "qkv":
        rows = len(layer[f"self_attn.{name}_proj.weight"])
        layer[f"self_attn.{name}_proj.weight"] = _noise(rows, 2 * WIDTH)
    layer["hidden_norm.weight"] = 1 + _noise(WIDTH)
    ids = torch.arange(0, 480, 5)
    return {f"{block}.{name}": tensor for name, tensor in layer.items()} | {
        "fc.weight": _noise(WIDTH, 3 * WIDTH),
        "norm.weight": 1 + _noise(WIDTH),
        "lm_head.weight": _head()[ids],
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.isin(torch.arange(tiny.VOCAB), ids),
    }


_BLOCK = _SIZES | {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-6}


def _specforge():
    config = _BLOCK | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 96}
    return config, _eagle3_tensors("midlayer")


def _speculators():
    """It reads what leaves the last layer too."""
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 96,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 4],
        "transformer_layer_config": _BLOCK,
    }
    return config, _eagle3_tensors("layers.0") | {"embed_tokens.weight": _noise(tiny.VOCAB, WIDTH)}


DRAFTS = {
    "dflash": (_dflash, "qwen3"),
    "dflash-hybrid": (_dflash, "qwen35"),
    "dspark": (_dspark, "qwen3"),
    "dflash2": (_dflash2, "qwen3"),
    "specforge": (_specforge, "qwen3"),
    "speculators": (_speculators, "qwen35"),
    "dspark-trimmed": (_trimmed_dspark, "qwen3"),
    "dflash-scaled": (_scaled_dflash, "qwen3"),
}
