import numpy as np
import pytest
import torch

from distill.train import loss
from distill.train.loss import (
    all_columns,
    generalised_cross_entropy,
    kl_loss,
    loss_and_gradient,
    loss_of_logits,
    sampled_columns,
)


def problem(vocab, k, rows=100):
    torch.manual_seed(0)
    top = torch.randn(rows, vocab).mul(4).log_softmax(1).topk(k)
    return torch.randn(rows, 16), torch.randn(vocab, 16) / 4, top.indices.numpy(), top.values


def test_chunks_give_torchs_kl_and_its_gradient(monkeypatch):
    monkeypatch.setattr(loss, "_MOST_LOGITS", 1000)
    hidden, head, top, teacher = problem(50, 49)  # a tail of one token makes it the exact KL
    full = torch.zeros(100, 50).scatter(1, torch.tensor(top), teacher.exp())
    full += (full == 0) * (1 - full.sum(1, keepdim=True)).clamp_min(0)
    log_q = (hidden.requires_grad_() @ head.T).log_softmax(1)
    expected = torch.nn.functional.kl_div(log_q, full, reduction="batchmean")
    rows_seen = []

    def counted(logits, *rest):
        rows_seen.append(len(logits))
        return kl_loss(logits, *rest)

    value, gradient = loss_and_gradient(counted, hidden, all_columns(head, top), teacher)
    assert value == pytest.approx(expected.item(), rel=1e-4) and max(rows_seen) == 32
    assert torch.allclose(gradient, torch.autograd.grad(expected, hidden)[0], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sampled_head_stands_for_the_whole(dtype):
    hidden, head, top, teacher = problem(30_000, 8)
    columns = sampled_columns(head, top, np.random.default_rng(0), dtype)
    exact, slope = loss_and_gradient(kl_loss, hidden, all_columns(head, top), teacher)
    value, gradient = loss_and_gradient(kl_loss, hidden, columns, teacher)
    assert len(columns.head) <= 3072 and value == pytest.approx(exact.item(), rel=0.01)
    assert torch.cosine_similarity(gradient.flatten(), slope.flatten(), 0) > 0.98


def test_masked_logits_and_certain_students_stay_finite():
    logits = torch.tensor([[90.0, 0, -90, 0]], requires_grad=True)
    value = loss_of_logits(
        kl_loss, logits, torch.tensor([[0, 1]]), torch.tensor([[-0.5, -torch.inf]])
    )
    assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all()


def test_the_shortfall_falls_toward_the_teachers_token_and_gives_up_on_hopeless_ones():
    logits = torch.tensor([[30.0, 0, 0], [0, 0, 0], [-30, 0, 0]], requires_grad=True)
    values = loss_of_logits(
        generalised_cross_entropy,
        logits,
        torch.tensor([[0, 1]] * 3),
        torch.tensor([[0, -torch.inf]] * 3),
    )
    assert values.tolist() == pytest.approx([0, 4 * (1 - 3**-0.25), 4], abs=0.01)
    _, unsure, hopeless = torch.autograd.grad(values.sum(), logits)[0][:, 0]
    assert unsure < 100 * hopeless < 0
