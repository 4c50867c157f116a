"""A model whose answers are known: each token is followed by the next of its script."""

import torch
import transformers

import distill
from tests import tiny

END = 2


def scripted(folder, *scripts, special=(), plain=(), template=tiny.CHATML):
    """Gives a GGUF. After any other token it ends. A script's token scores four times the end."""
    tiny.make(folder, "qwen2", template=template)
    words = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    words.add_tokens(list(special), special_tokens=True)
    words.add_tokens(list(plain))
    words.save_pretrained(folder)
    width = 576
    sizes = {"hidden_size": width, "vocab_size": width, "intermediate_size": 32}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=9, eos_token_id=END, bos_token_id=0
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.dim() == 1)
    model.model.embed_tokens.weight.copy_(torch.eye(width))
    model.lm_head.weight[END] = 0.5
    for tokens in map(words.encode, scripts):
        model.lm_head.weight[tokens[1:], tokens[:-1]] = 2
    for old in folder.glob("model*"):
        old.unlink()
    model.save_pretrained(folder)
    distill.export_gguf(folder, path := folder / "scripted.gguf", quant="F32")
    return path
