"""Soap as a `torch.optim.Optimizer`: weight decay and closures."""

import pytest
import torch

from nca_policies import Soap


def test_weight_decay_on_vector_matches_adamw():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    options = {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.3}
    optimizers = [Soap([actual], **options), torch.optim.AdamW([expected], **options)]
    for _ in range(12):
        actual.grad = expected.grad = torch.randn(5)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_weight_decay_negative_is_rejected():
    with pytest.raises(ValueError, match="weight_decay"):
        Soap([torch.nn.Parameter(torch.ones(1))], weight_decay=-1)


def test_step_with_closure_uses_its_gradient_and_returns_its_loss():
    weight = torch.nn.Parameter(torch.ones(2, 2))

    def compute_loss():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert Soap([weight], lr=0.1).step(compute_loss) == 4
    torch.testing.assert_close(weight.detach(), torch.full((2, 2), 0.9))


def test_step_after_loading_state_without_weight_decay():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = Soap([weight], lr=0.1)
    state = optimizer.state_dict()
    del state["param_groups"][0]["weight_decay"]
    optimizer.load_state_dict(state)
    weight.grad = torch.ones(2)
    optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.full((2,), 0.9))
