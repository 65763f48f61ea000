"""A transformers model whose layers and head FSDP2 shards one by one, or that DDP wraps."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from arcweld.integrations.transformers import apply, token_logps
from harness.models import assert_same, batch, gradients, tiny_model

pytestmark = pytest.mark.ranks(1, 2)


def mean_gradients(model, rank):
    """Of the unpatched model's loss, over every rank's batch."""
    for index in range(rank.count):
        (model(**batch(rank.device, index)).loss / rank.count).backward()
    return gradients(model)


def whole(gradient, rank):
    """Through the host: gloo can't gather a DTensor on a GPU."""
    if not isinstance(gradient, DTensor):
        return gradient
    return torch.cat(rank.gather(gradient.to_local().cpu())).to(rank.device)


def assert_both_losses_match(model, expected, rank, with_router_loss=False):
    inputs = batch(rank.device, rank.index)

    def own_loss():
        output = model(**inputs)
        assert output.logits is None
        return output.loss

    def from_logps():
        return -token_logps(model, **inputs).logp.sum() / (inputs["labels"][:, 1:] != -100).sum()

    for loss in [own_loss] if with_router_loss else [own_loss, from_logps]:
        model.zero_grad()
        loss().backward()
        assert_same({name: whole(each, rank) for name, each in gradients(model).items()}, expected)


@pytest.mark.parametrize(("family", "is_applied_first"), [("llama", True), ("llama", False), ("mixtral", True)])
def test_fsdp2_with_a_head_of_its_own(rank, family, is_applied_first):
    expected, model = mean_gradients(tiny_model(family, rank.device), rank), tiny_model(family, rank.device)
    mesh = init_device_mesh(rank.device.type, (rank.count,))
    if is_applied_first:
        apply(model)
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    apply(model)
    assert_both_losses_match(model, expected, rank, with_router_loss=family == "mixtral")


def test_fsdp2_with_the_last_norm_and_the_head_in_one_group(rank):
    expected, model = mean_gradients(tiny_model("llama", rank.device), rank), tiny_model("llama", rank.device)
    apply(model)
    for group in ([model.model.norm, model.lm_head], model):
        fully_shard(group, mesh=init_device_mesh(rank.device.type, (rank.count,)))
    assert_both_losses_match(model, expected, rank)


def test_ddp_finds_every_parameter_used(rank):
    expected, model = mean_gradients(tiny_model("llama", rank.device), rank), tiny_model("llama", rank.device)
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    apply(model)
    assert_both_losses_match(model, expected, rank)
