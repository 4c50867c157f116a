"""Lists what llama.cpp offers and fixes for each architecture. Asking for other states aborts it.

A test holds these lists to llama.cpp's source.
"""

# What enters each layer.
LAYER_INPUTS = frozenset({
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite",
    "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense", "hunyuan_vl",
    "k2-horizon", "lfm2", "lfm2moe", "lfm3", "llama", "maion-coder", "mimo2", "minicpm",
    "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4", "muse-glimmer", "muse-spark",
    "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe",
    "qwen3next", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1", "zaya1",
})  # fmt: skip

# The graphs of all others show what leaves each layer, except these.
UNSEEN_LAYERS = frozenset({"gemma3n", "plamo2"})

# What leaves the last layer.
LAST_OUTPUT = frozenset(
    {"deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe"}
)

# These can run a multi-token head of their own.
MTP = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe",
    "glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next",
    "qwen4exp", "step35", "xing4_0",
})  # fmt: skip

# A head must have these tensors, although the model loads without them.
MTP_NEEDS = {"mimo2": ("attn_qkv", "ffn_up")}

# These may have one such head for each token ahead.
SEVERAL_MTP_HEADS = frozenset({"hy_v3", "mimo2", "step35"})

# The state that a multi-token head reads.
NEXTN = MTP | {"gemma4", "gpt-oss", "nemotron_h"}

# One layer in so many has no RoPE, and no key of a GGUF can say which.
ROPELESS_EVERY = {"afmoe": 4, "llama4": 4, "smallthinker": 4, "smollm3": 4}
