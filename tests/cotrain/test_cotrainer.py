import shutil

import pytest
import torch
import transformers

import distill
from distill.cotrain.samples import samples_of
from tests import tiny

ROWS = [
    {"input_ids": tokens, "labels": [-100] * 4 + tokens[4:]}
    for tokens in torch.randint(
        5, 40, (32, 40), generator=torch.Generator().manual_seed(0)
    ).tolist()
]


def fine_tune(target, out, *callbacks, resume=None):
    """With dropout, so that any use of the random generator would show."""
    model = transformers.AutoModelForCausalLM.from_pretrained(target, attention_dropout=0.2)
    settings = {"max_steps": 12, "save_steps": 6, "learning_rate": 3e-3, "use_cpu": True}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(out, **settings, disable_tqdm=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=[*callbacks])
    trainer.train(resume_from_checkpoint=resume)
    return model.eval()


def kl_loss(target, folder):
    tokens = ROWS[0]["input_ids"]
    wanted = target(torch.tensor([tokens])).logits[0].detach().log_softmax(1)
    own = torch.tensor(tiny.transformers_logits(folder, tokens)).log_softmax(1)
    return float((wanted.exp() * (wanted - own)).sum(1).mean())


def test_the_callback_changes_nothing_resumes_and_ends_in_a_draft(folder_of, tmp_path):
    target, draft = folder_of(), folder_of(num_hidden_layers=2)
    alone = fine_tune(target, tmp_path / "alone")
    beside = fine_tune(target, out := tmp_path / "beside", callback := distill.DraftCallback(draft))
    assert all(map(torch.equal, alone.parameters(), beside.parameters()))
    assert callback.seconds > 0 and not beside._forward_hooks
    assert kl_loss(beside, out / "draft") < 0.99 * kl_loss(beside, draft)
    distill.export_gguf(out / "draft", exported := tmp_path / "draft.gguf")
    assert distill.check_draft(target, exported)["compatible"]

    unbroken = (out / "draft/model.safetensors").read_bytes()
    shutil.rmtree(out / "checkpoint-12")
    fine_tune(target, out, distill.DraftCallback(draft), resume=True)
    assert (out / "draft/model.safetensors").read_bytes() == unbroken


def test_a_hand_written_loop(folder_of, gguf_of, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of()).train()
    draft = gguf_of("qwen2", num_hidden_layers=2)
    passes, generator = [], torch.get_rng_state()
    model.model.register_forward_hook(lambda *_: passes.append(1))
    cotrainer, losses = distill.CoTrainer(model, draft), []
    for _ in range(12):
        model(torch.tensor([ROWS[0]["input_ids"]]))
        losses.append(cotrainer.step())
    assert losses[-1] < losses[0] and len(passes) == 12
    assert torch.equal(generator, torch.get_rng_state())
    assert all(weight.grad is None for weight in model.parameters())
    model.eval()(torch.tensor([[5, 6, 7]]))
    assert cotrainer.step() is None
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(distill.DistillError, match="not a draft of ours"):
        cotrainer.save_draft(tmp_path)
    cotrainer.save_state(tmp_path / "state")
    with pytest.raises(distill.DistillError, match="another draft's state"):
        distill.CoTrainer(model, folder_of(num_hidden_layers=1)).load_state(tmp_path / "state")


def test_padding_prompts_and_packing_are_left_out_of_the_loss():
    logits = torch.eye(64)[None, :7] * 9
    tokens = torch.arange(10, 17)[None]
    padded = {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 0]])}
    padded["labels"] = torch.tensor([[-100, -100, -100, -100, 14, 15, 16]])
    (sample,) = samples_of({"input_ids": tokens, **padded}, logits, 64)
    assert sample["token"].tolist() == [12, 13, 14] and sample["role"].tolist() == [0, 2, 2]
    assert sample["top"][1:, 0].tolist() == [3, 4]
    packed = {"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}
    assert [s["token"].tolist() for s in samples_of(packed, logits, 64)] == [[10, 11], [13, 14, 15]]
    with pytest.raises(distill.DistillError, match="fused loss"):
        samples_of(packed, None, 64)


def test_its_files_are_private_and_its_state_knows_its_draft(folder_of, tmp_path, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of()).train()
    cotrainer = distill.CoTrainer(model, folder_of(num_hidden_layers=2))
    model.lm_head.weight.data[7] = torch.nan
    model(torch.tensor([ROWS[0]["input_ids"][:7]]))
    cotrainer.step()
    cotrainer.save_state(tmp_path / "state")
    cotrainer.save_draft(tmp_path / "draft")
    assert "untrained draft" in capsys.readouterr().err
    made = [*tmp_path.glob("*/*"), tmp_path / "draft"]
    assert len(made) > 3 and not any(path.stat().st_mode & 0o77 for path in made)
    same_shape = distill.CoTrainer(model, folder_of(num_hidden_layers=2, seed=1))
    with pytest.raises(distill.DistillError, match="another draft's state"):
        same_shape.load_state(tmp_path / "state")
