"""A transformers model whose layers and head FSDP2 shards one by one, or that DDP wraps."""

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

from arcweld.integrations.transformers import apply, remove, token_logps
from harness.models import FUSED_SIZES, batch, tiny_model, with_lora
from harness.op_counts import OpCounter, spy_on
from harness.steps import assert_same, gradients, loss_from_logps, mean_gradients

pytestmark = pytest.mark.ranks(1, 2)


def whole(gradient, rank):
    """Through the host: gloo can't gather a DTensor on a GPU."""
    if not isinstance(gradient, DTensor):
        return gradient
    return torch.cat(rank.gather(gradient.to_local().cpu())).to(rank.device)


def whole_gradients(model, rank):
    return {name: whole(each, rank) for name, each in gradients(model).items()}


def assert_both_losses_match(model, expected, rank, with_router_loss=False):
    inputs = batch(rank.device, rank.index)

    def own_loss(model, inputs):
        output = model(**inputs)
        assert output.logits is None
        return output.loss

    for loss in [own_loss] if with_router_loss else [own_loss, loss_from_logps]:
        model.zero_grad()
        loss(model, inputs).backward()
        assert_same(whole_gradients(model, rank), expected)


@pytest.mark.parametrize(
    ("family", "is_applied_first"), [("llama", True), ("llama", False), ("mixtral", True), ("phi3", False)]
)
def test_fsdp2_with_a_head_of_its_own(rank, family, is_applied_first):
    expected, model = mean_gradients(tiny_model(family, rank.device), rank), tiny_model(family, rank.device)
    mesh = init_device_mesh(rank.device.type, (rank.count,))
    if is_applied_first:
        apply(model)
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    apply(model)
    assert_both_losses_match(model, expected, rank, with_router_loss=family == "mixtral")


@pytest.mark.filterwarnings("ignore:apply. FP8 needs a Hopper GPU")
def test_fsdp2_in_fp8(rank):
    alone, model = (tiny_model("llama", rank.device, **FUSED_SIZES) for _ in range(2))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh(rank.device.type, (rank.count,)))
    assert apply(model, precision="fp8").fp8 == apply(alone, precision="fp8").fp8 != ()
    model(**batch(rank.device, rank.index)).loss.backward()
    assert_same(whole_gradients(model, rank), mean_gradients(alone, rank))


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


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids="+".join)
@pytest.mark.parametrize("is_applied_first", [True, False])
def test_fsdp2_with_each_trainable_leaf_of_a_peft_head_on_its_own(rank, options, is_applied_first):
    plain, model = (with_lora(tiny_model("llama", rank.device), **options) for _ in range(2))
    if is_applied_first:
        apply(model)
    leaves = [each for each in model.modules() if isinstance(each, torch.nn.Linear) and each.weight.requires_grad]
    for module in (*leaves, model):
        fully_shard(module, mesh=init_device_mesh(rank.device.type, (rank.count,)))
    if not is_applied_first:
        assert "a layer inside its head is hooked or sharded" in apply(model).skipped[""]
    model(**batch(rank.device, rank.index)).loss.backward()
    assert_same(whole_gradients(model, rank), mean_gradients(plain, rank))


@pytest.mark.filterwarnings("ignore:Arcweld leaves")
@pytest.mark.parametrize("group", ["embed_tokens", "mlp", "lora_B.default"])
def test_fsdp2_with_adapters_and_checkpointing(rank, group):
    """Each layer is a group, and so is each module of this name."""
    plain, model = (with_lora(tiny_model("phi3", rank.device), target_modules="all-linear") for _ in range(2))
    model.gradient_checkpointing_enable()
    inner = [module for name, module in model.named_modules() if name.endswith(group)]
    for module in (*inner, *model.get_decoder().layers, model):
        fully_shard(module, mesh=init_device_mesh(rank.device.type, (rank.count,)))
    is_fused = "lora" not in group
    assert ("linear" in apply(model).replaced) == is_fused
    with spy_on("attention_inputs") as attention, spy_on("mlp") as mlp:
        model(**batch(rank.device, rank.index)).loss.backward()
    assert attention.call_count == mlp.call_count == 4 * is_fused
    assert_same(whole_gradients(model, rank), mean_gradients(plain, rank))


def test_fsdp2s_output_dtype_does_not_round_log_probs(rank):
    plain, model, inputs = tiny_model("llama", rank.device), tiny_model("llama", rank.device), batch(rank.device)
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    for module in (model.lm_head, model):
        fully_shard(module, mesh=init_device_mesh(rank.device.type, (rank.count,)), mp_policy=policy)
    expected, actual = (token_logps(each, **inputs).logp for each in (plain, model))
    torch.testing.assert_close(actual, expected)
    (expected.sum() + actual.sum()).backward()
    assert_same(whole_gradients(model, rank), gradients(plain))


@pytest.mark.parametrize("is_applied_first", [True, False])
def test_remove_and_apply_again_under_fsdp2(rank, is_applied_first):
    expected, model = mean_gradients(tiny_model("llama", rank.device), rank), tiny_model("llama", rank.device)
    if is_applied_first:
        apply(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh(rank.device.type, (rank.count,)))
    report = apply(model)
    remove(model)
    with OpCounter() as counter:
        model(**batch(rank.device, rank.index)).loss.backward()
    assert not counter.calls
    assert apply(model) == report
    assert not report.skipped
    assert_both_losses_match(model, expected, rank)


@pytest.mark.ranks(2)
def test_tensor_parallel_layers_are_called(rank):
    """On the CPU in every world, since gloo can't gather a DTensor on a GPU."""
    plain, model = (tiny_model("llama", vocab_size=132) for _ in range(2))
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, init_device_mesh("cpu", (rank.count,)), plan)
    assert apply(model).skipped.keys() == {"", *(name for name, _ in model.named_modules() if name.endswith("_proj"))}
    for each in (plain, model):
        each(**batch()).loss.backward()
    assert_same(
        {"embedding": model.model.embed_tokens.weight.grad}, {"embedding": plain.model.embed_tokens.weight.grad}
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would give each rank a GPU of its own")
@pytest.mark.ranks(2)
def test_transformers_expert_parallelism(rank, tmp_path):
    if rank.index == 0:
        tiny_model("qwen3_moe").save_pretrained(tmp_path)
    rank.gather(torch.zeros(1))
    options = {"distributed_config": DistributedConfig(tp_size=rank.count, enable_expert_parallel=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).train()
    inputs = batch(model.device)
    expected = model(**inputs).loss
    report = apply(model)
    assert "model.layers.1.mlp.experts" in report.skipped
    torch.testing.assert_close(model(**inputs).loss, expected)
