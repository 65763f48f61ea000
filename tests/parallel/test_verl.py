"""`arcweld.integrations.verl`, alone and on shards, against the installed verl's PyTorch implementation."""

import os
import re
import subprocess
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from arcweld import integrations
from harness.calls import relative_error
from harness.models import tiny_model
from harness.op_counts import OpCounter
from harness.shards import collectives_so_far

MODULE = "verl.utils.kernel.linear_cross_entropy"
PATCHER = "verl.models.transformers.monkey_patch"
VOCAB, WIDTH, TEMPERATURE = 518, 64, 0.7

pytestmark = pytest.mark.skipif(find_spec("verl") is None, reason="needs verl")


@pytest.fixture
def module(monkeypatch):
    """The module that holds verl's hook, which is put back after the test."""
    module = import_module(MODULE)
    monkeypatch.setattr(module, "linear_cross_entropy", module.linear_cross_entropy)
    patcher = import_module(PATCHER)
    monkeypatch.setattr(patcher, "patch_forward_with_backends", patcher.patch_forward_with_backends)
    return module


def patched_function():
    integrations.verl.apply()
    return import_module(MODULE).linear_cross_entropy


def verls_function(hidden, weight, labels, temperature, reduction):
    head = import_module("verl.utils.experimental.torch_functional").FusedLinearForPPO()
    logp, entropy = head(hidden.flatten(0, -2), weight, labels.flatten(), temperature)
    return {"none": logp, "sum": logp.sum(), "mean": logp.mean()}[reduction], entropy


def make_inputs(device, hidden_rows=(37, 1), label_rows=(1, 37)):
    """By default in the shapes that Megatron passes."""
    torch.manual_seed(0)
    inputs = torch.randn(*hidden_rows, WIDTH), 0.3 * torch.randn(VOCAB, WIDTH), torch.randint(VOCAB, label_rows)
    return [tensor.to(device) for tensor in inputs]


def results_of(function, hidden, weight, labels, reduction="none", *group):
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
    outputs = function(*leaves, labels, TEMPERATURE, reduction, *group)
    torch.manual_seed(1)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [torch.randn_like(output) for output in outputs])]


def assert_agree(ours, own):
    for name, value, expected in zip(("logp", "entropy", "grad_hidden", "grad_weight"), ours, own, strict=True):
        assert (value.shape, value.dtype) == (expected.shape, expected.dtype), name
        assert relative_error(value.detach(), expected.detach()) <= 1e-5, name


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("rows", [((37, 1), (1, 37)), ((3, 200), (3, 200)), ((5,), (5,))])
def test_agrees_with_verls_pytorch_head(device, module, rows, reduction):
    inputs = make_inputs(device, *rows)
    assert_agree(results_of(patched_function(), *inputs, reduction), results_of(verls_function, *inputs, reduction))


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=["by default", "if asked"])
def test_passes_recompute_on(module, options):
    integrations.verl.apply(**options)
    with mock.patch.object(integrations.verl, "linear_token_stats", wraps=integrations.verl.linear_token_stats) as op:
        module.linear_cross_entropy(*make_inputs("cpu"))
    assert op.call_args.kwargs["recompute"] is options.get("recompute")


def test_no_rows(device, module):
    inputs = make_inputs(device, (1, 0), (1, 0))
    assert_agree(results_of(patched_function(), *inputs), results_of(verls_function, *inputs))


@pytest.mark.ranks(1, 2)
def test_a_group_shares_the_vocabulary_and_leaves_the_hidden_gradient_unsummed(rank):
    hidden, weight, labels = make_inputs(rank.device)
    logp, entropy, grad_hidden, grad_weight = results_of(verls_function, hidden, weight, labels)
    arguments = (patched_function(), hidden, weight.chunk(rank.count)[rank.index], labels, "none", dist.group.WORLD)
    ours = results_of(*arguments)
    dist.all_reduce(ours[2])
    assert_agree(ours, [logp, entropy, grad_hidden, grad_weight.chunk(rank.count)[rank.index]])

    before = collectives_so_far()
    results_of(*arguments)
    assert collectives_so_far() == before + (rank.count > 1)


def test_verls_own_model_forward_calls_it(module):
    from verl.models.transformers import dense_common

    model = tiny_model("llama", vocab_size=VOCAB)
    inputs = {"input_ids": torch.randint(VOCAB, (1, 9)), "temperature": TEMPERATURE, "return_dict": True}
    integrations.verl.apply()
    ours = dense_common.forward_with_triton_backend(model, **inputs)
    own = dense_common.forward_with_torch_backend(model, **inputs)
    torch.testing.assert_close((ours.log_probs, ours.entropy), (own.log_probs[0], own.entropy[0]))


def prepared(model, monkeypatch, backend="triton"):
    """As verl's workers leave it. They replace its class's `forward`, which is put back after the test."""
    monkeypatch.setattr(type(model), "forward", type(model).forward)
    import_module(PATCHER).patch_forward_with_backends(model, use_fused_kernels=True, fused_kernels_backend=backend)
    return model


# A soft cap, a scale by division and by product, a bias, and none.
@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere", "phi", "qwen3_moe"])
@pytest.mark.parametrize("models", [False, True])
def test_the_fused_forward_gives_the_models_own_log_probs(module, monkeypatch, family, models):
    actor, reference, tokens = tiny_model(family), tiny_model(family), torch.randint(1, 99, (1, 9))
    log_p = (actor(tokens).logits / TEMPERATURE).log_softmax(-1)
    expected = log_p.gather(-1, tokens.roll(-1, -1)[..., None]).flatten()
    integrations.verl.apply(models=models)
    for model in [prepared(each, monkeypatch) for each in (actor, reference)]:
        with OpCounter() as counter:
            # As PEFT calls it, past any hooks.
            output = model.forward(input_ids=tokens, temperature=TEMPERATURE, return_dict=True)
        torch.testing.assert_close(output.log_probs, expected)
        assert (counter.parts["rotary"] > 0) == models


def test_what_the_fused_forward_would_get_wrong_is_refused(module, monkeypatch):
    integrations.verl.apply()
    prepared(tiny_model("llama"), monkeypatch, "torch")
    with pytest.raises(ValueError, match="torch backend would drop the soft cap, scale or bias of a Gemma2ForCausalLM"):
        prepared(tiny_model("gemma2"), monkeypatch, "torch")
    # It scales the hidden states after its backbone.
    model = tiny_model("minicpm3", num_key_value_heads=4, q_lora_rank=8, kv_lora_rank=8)
    with pytest.raises(ValueError, match="logits aren't just a scaled and soft-capped product"):
        prepared(model, monkeypatch)


class ColumnParallelLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), None

    forward.__module__ = "megatron.core.tensor_parallel.layers"


class CappedOutputLayer(ColumnParallelLinear):
    def forward(self, x):
        return super().forward(x)[0].tanh(), None


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"output_layer": CappedOutputLayer(2, 2, bias=False)}, "what CappedOutputLayer.forward does to the logits"),
        ({"output_layer": ColumnParallelLinear(2, 2)}, "the head's bias"),
        ({"_scale_logits": lambda logits: logits / 8}, "the logits' scale"),
    ],
)
def test_megatron_is_refused_a_head_that_it_would_get_wrong(module, monkeypatch, parts, cause):
    # The real module needs Megatron.
    fused, patched = ModuleType("verl.models.mcore.model_forward_fused"), []
    fused.patch_fused_forward, fused._get_patching_model = patched.append, lambda model: model
    monkeypatch.setitem(sys.modules, fused.__name__, fused)
    integrations.verl.apply()
    plain = {"output_layer": ColumnParallelLinear(2, 2, bias=False), "_scale_logits": lambda logits: logits}
    with pytest.raises(ValueError, match=f"would drop {cause}.*: set use_fused_kernels=False"):
        fused.patch_fused_forward(SimpleNamespace(**plain | parts))
    last_stage, first_stage = SimpleNamespace(**plain), SimpleNamespace()
    fused.patch_fused_forward(last_stage)
    fused.patch_fused_forward(first_stage)
    assert patched == [last_stage, first_stage]


def test_a_module_that_bound_the_name_already_follows(module, monkeypatch):
    # The real one needs Megatron.
    early = ModuleType("verl.models.mcore.model_forward_1f1b_overlap")
    early.linear_cross_entropy = original = module.linear_cross_entropy
    monkeypatch.setitem(sys.modules, early.__name__, early)
    for _ in range(2):
        assert patched_function() is early.linear_cross_entropy is not original
    assert import_module("verl.utils.kernel").linear_cross_entropy is module


def test_a_worker_can_apply_it_while_verl_is_being_imported(tmp_path):
    (tmp_path / "use_arcweld.py").write_text("import arcweld\n\narcweld.integrations.verl.apply()\n")
    script = f"from {MODULE} import linear_cross_entropy as function; print(function.__module__)"
    environment = os.environ | {"VERL_USE_EXTERNAL_MODULES": "use_arcweld"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    assert output.split()[-1] == "arcweld.integrations.verl"


def test_an_unknown_reduction_is_refused(module):
    with pytest.raises(ValueError, match=r"reduction must be one of .*, but is 'max'"):
        patched_function()(*make_inputs("cpu"), 1.0, "max")


@pytest.mark.parametrize("name", ["LinearCrossEntropy", "linear_cross_entropy"])
def test_an_unknown_hook_is_refused_with_the_version(module, monkeypatch, name):
    monkeypatch.delattr(module, name)
    with pytest.raises(RuntimeError, match=f"verl {re.escape(metadata.version('verl'))}: .*{name}"):
        integrations.verl.apply()
