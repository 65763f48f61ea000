"""A model's training step, and how a patched model's is compared with its unpatched twin's."""

import torch

from arcweld.integrations.transformers import apply, token_logps
from harness.models import batch


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def train_once(model, inputs):
    """The loss, and each parameter's gradient."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def own_loss(model, inputs):
    return model(**inputs).loss


def loss_from_logps(model, inputs):
    return -token_logps(model, **inputs).logp.sum() / (inputs["labels"][:, 1:] != -100).sum()


def mean_gradients(model, rank, loss_of=own_loss):
    """Over every rank's batch."""
    for index in range(rank.count):
        (loss_of(model, batch(rank.device, index)) / rank.count).backward()
    return gradients(model)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_same(actual, expected, tolerance=1e-4):
    """Tensors by name, in fp32. A name may have a wrapper's prefix, so they pair by their order."""
    assert len(actual) == len(expected) > 0
    errors = {
        name: relative_error(*pair) for name, *pair in zip(expected, actual.values(), expected.values(), strict=True)
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_bf16_is_as_close_to_fp32(model, inputs, autocast):
    """With `apply` as without."""

    def flat_gradient():
        return torch.cat([each.flatten() for name, each in train_once(model, inputs).items() if name != "loss"])

    model.bfloat16().float()
    truth = flat_gradient()
    model.to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        plain = flat_gradient()
        apply(model)
        patched = flat_gradient()
    assert patched.dtype == plain.dtype
    assert relative_error(patched, truth) < 1.5 * relative_error(plain, truth)
