"""Clamped gates, experts with biases, and Llama 4's experts, against the modules of transformers."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from arcweld.integrations._transformers.guards import Skip
from arcweld.integrations._transformers.select import patch_module
from arcweld.integrations.transformers import apply
from harness.models import batch, tiny_model
from harness.op_counts import OpCounter
from harness.releases import edited, modeling
from harness.steps import assert_same, gradients, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("error:Arcweld leaves")

ROWS, WIDTH, INNER, EXPERTS = 512, 32, 24, 4
# Each class's package, and the attribute that holds its limit.
CLAMPED = {
    "DeepseekV4Experts": ("deepseek_v4", "limit"),
    "DeepseekV4MLP": ("deepseek_v4", "limit"),
    "Glm5NextTextExperts": ("glm5_next", "swiglu_limit"),
    "Glm5NextTextMLP": ("glm5_next", "swiglu_limit"),
    "GptOssExperts": ("gpt_oss", "limit"),
    "MiniMaxM3VLDenseMLP": ("minimax_m3_vl", "swiglu_limit"),
    "MiniMaxM3VLExperts": ("minimax_m3_vl", "swiglu_limit"),
    "Step3p7Experts": ("step3p7", "limit"),
    "Step3p7MLP": ("step3p7", "limit"),
}


def clamped_module(name, device="cpu", release=None):
    """With a limit that many of its values reach."""
    package, limit = CLAMPED[name]
    sizes = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "dense_intermediate_size"], INNER)
    sizes |= dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], EXPERTS)
    settings = {"hidden_act": "silu", "mlp_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    settings |= {"swiglu_limits": None, "swiglu_limits_shared": None, "limit_after_act": True}
    cls = getattr(release or modeling(package), name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls).parameters else {}
    module = cls(SimpleNamespace(hidden_size=WIDTH, _experts_implementation="eager", **sizes, **settings), **layer)
    if name.endswith("Experts") and not hasattr(module, "has_gate"):
        pytest.skip(f"this release of transformers doesn't have {name} behind its interface for experts")
    setattr(module, limit, 0.75)
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module.to(device)


def results(module, compiled=False):
    parameter, generator = next(module.parameters()), torch.Generator().manual_seed(1)
    x = torch.randn(ROWS, WIDTH, generator=generator).bfloat16().to(parameter).requires_grad_()
    weights, ids = torch.rand(ROWS, EXPERTS, generator=generator).topk(2)
    weights = weights.bfloat16().to(parameter).requires_grad_()
    routing = {"weights": weights} if type(module).__name__.endswith("Experts") else {}
    module.zero_grad()
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    out = call(x, ids.to(x.device), weights) if routing else call(x)
    out.backward(torch.randn(out.shape, generator=generator).bfloat16().to(out))
    return {"out": out.detach(), **{key: each.grad for key, each in ({"x": x} | routing).items()}, **gradients(module)}


def counted(module):
    with OpCounter() as counter:
        return results(module), counter.calls


@pytest.mark.parametrize("name", CLAMPED)
def test_a_clamped_gate_is_fused_and_follows_its_limit(name, device):
    plain, patched = clamped_module(name, device), clamped_module(name, device)
    part = patch_module(patched).part
    no_limit = None if "limit is not None" in inspect.getsource(type(plain)) else math.inf
    for limit in (0.75, 2, no_limit):
        for module in (plain, patched):
            setattr(module, CLAMPED[name][1], limit)
        actual, calls = counted(patched)
        assert_same(actual, results(plain))
        ops = ["moe_mlp"] if part == "experts" else ["gated_activation", "gated_activation_swiglu", "gated_linear"]
        assert sum(calls[op] for op in ops) == 1


@pytest.mark.parametrize("name", CLAMPED)
def test_a_clamped_gate_in_bf16_is_as_close_to_fp32_as_it_was(name, device):
    module = clamped_module(name, device).bfloat16().float()

    def flat_results():
        return torch.cat([each.flatten() for each in results(module).values()])

    truth = flat_results()
    module.bfloat16()
    plain = flat_results()
    patch_module(module)
    assert relative_error(flat_results(), truth) < 1.5 * relative_error(plain, truth)


def test_values_at_a_limit_get_the_gradient_that_pytorch_gives_them():
    mlp = clamped_module("DeepseekV4MLP")
    for layer in (mlp.gate_proj, mlp.up_proj):
        nn.init.zeros_(layer.weight)
        nn.init.constant_(layer.bias, mlp.limit)
    expected = results(mlp)
    patch_module(mlp)
    assert_same(results(mlp), expected)


@pytest.mark.parametrize("name", ["GptOssExperts", "Step3p7MLP"])
def test_a_clamped_gate_compiles_as_one_graph(name):
    module = clamped_module(name)
    expected = results(module)
    patch_module(module)
    assert_same(results(module, compiled=True), expected)


# The first two differ only at values that no probe would try.
GATE_EDITS = {
    "a clamp from below": ("gate.clamp(max=self.swiglu_limit)", "gate.clamp(min=-1e4, max=self.swiglu_limit)"),
    "a second clamp": ("(up + 1.0) * glu", "(up + 1.0) * glu.clamp(max=1e4).clamp(max=1e5)"),
    "an uneven clamp": ("min=-self.swiglu_limit", "min=-self.swiglu_alpha"),
    "a sigmoid of the up": ("sigmoid(gate * self.swiglu_alpha)", "sigmoid(up * self.swiglu_alpha)"),
    "the up first": ("gate, up = gate_up.chunk", "up, gate = gate_up.chunk"),
    "a write in place": ("glu = gate *", "_ = up.mul_(2); glu = gate *"),
    "a branch": ("glu = gate *", "if self.swiglu_limit is not None: up = up * 2\n        glu = gate *"),
}


@pytest.mark.parametrize("edit", GATE_EDITS)
def test_another_gate_under_the_same_names_keeps_its_own_code(edit, tmp_path, monkeypatch):
    release = edited("minimax_m3_vl", *GATE_EDITS[edit], tmp_path, monkeypatch)
    mlp = clamped_module("MiniMaxM3VLDenseMLP", release=release)
    assert patch_module(mlp).skipped == "it isn't a gated MLP that Arcweld knows"
    experts = clamped_module("MiniMaxM3VLExperts", release=release)
    expected = results(experts)
    patch_module(experts)
    actual, calls = counted(experts)
    assert_same(actual, expected)
    assert (calls["moe_mlp"], calls["grouped_linear"]) == (0, 2)


@pytest.mark.parametrize(
    "new",
    [
        "gated_output = self._apply_gate(gate_up).clamp(max=1e4)",
        "gated_output = self._apply_gate(gate_up) * 2",
        "gated_output = self._apply_gate(gate_up) if self.training else gate_up[..., ::2]",
    ],
    ids=["clamped", "scaled", "branched"],
)
def test_another_eager_loop_under_the_same_names_is_skipped(new, tmp_path, monkeypatch):
    release = edited("gpt_oss", "gated_output = self._apply_gate(gate_up)", new, tmp_path, monkeypatch)
    with pytest.raises(Skip, match="its eager implementation has arithmetic that Arcweld doesn't know"):
        patch_module(clamped_module("GptOssExperts", release=release))


def test_a_gate_that_the_eager_loop_does_not_call_is_not_applied(tmp_path, monkeypatch):
    line = '    """Collection of expert weights stored as 3D tensors."""\n'
    gate = "    def _apply_gate(self, x): g, u = x.chunk(2, -1); return self.act_fn(g.clamp(max=9.0)) * u\n"
    config = tiny_model("mixtral").config
    model = edited("mixtral", line, line + gate, tmp_path, monkeypatch).MixtralForCausalLM(config)
    model.config._experts_implementation = "eager"
    assert "doesn't call" in apply(model).skipped["model.layers.0.mlp.experts"]


def test_a_learned_alpha_keeps_its_gradient():
    experts = clamped_module("GptOssExperts")
    patch_module(experts)
    plain = clamped_module("GptOssExperts")
    for module in (experts, plain):
        module.alpha = nn.Parameter(torch.tensor(1.3))
    assert_same(results(experts), results(plain))


@pytest.mark.parametrize("activation", [nn.GELU, nn.Mish])
def test_a_clamped_mlp_with_another_activation_is_left_alone(activation):
    plain, patched = clamped_module("DeepseekV4MLP"), clamped_module("DeepseekV4MLP")
    patch_module(patched)
    plain.act_fn = patched.act_fn = activation()
    with pytest.warns(UserWarning, match="Arcweld leaves an MLP"):
        assert_same(results(patched), results(plain))
    assert "activation" in patch_module(plain).skipped


def test_a_clamped_mlp_calls_its_hooked_layers():
    plain, patched = clamped_module("Step3p7MLP"), clamped_module("Step3p7MLP")
    patch_module(patched)
    for module in (plain, patched):
        module.up_proj.register_forward_hook(lambda _layer, _inputs, out: out.cos())
    with pytest.warns(UserWarning, match="Arcweld leaves a linear layer"):
        assert_same(results(patched), results(plain))


BLOCK = "model.layers.1.feed_forward"


@pytest.mark.parametrize("k", [1, 3])
def test_llama4_runs_only_the_chosen_experts(k, device):
    model, inputs = tiny_model("llama4_text", device, num_experts_per_tok=k), batch(device)
    inputs["output_hidden_states"] = True  # It leaves a recorder's hook on the router.
    expected = train_once(model, inputs)
    assert apply(model).replaced["experts"] == (BLOCK,)
    with OpCounter() as counter:
        assert_same(train_once(model, inputs), expected)
    assert counter.calls["moe_mlp"] == 1


@pytest.mark.parametrize("child", ["router", "experts", "experts.act_fn"])
def test_llama4_follows_a_hook_that_makes_every_expert_count(child):
    def shift(_module, _inputs, out):
        return (out[0] + 0.1, out[1]) if child == "router" else out + 0.1

    plain, patched = tiny_model("llama4_text"), tiny_model("llama4_text")
    apply(patched)
    for model in (plain, patched):
        model.get_submodule(f"{BLOCK}.{child}").register_forward_hook(shift)
    with pytest.warns(UserWarning, match="Arcweld leaves experts"):
        assert_same(train_once(patched, batch()), train_once(plain, batch()))
    assert "hooked" in apply(plain).skipped[BLOCK]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('float("-inf")).scatter_', "-3.0).scatter_"),
        ("torch.bmm(hidden_states, self.gate_up_proj)", "torch.bmm(hidden_states, self.gate_up_proj) + 1"),
        ("routed_in = routed_in *", "routed_in = routed_in +"),
    ],
    ids=["router", "experts", "block"],
)
def test_llama4_with_other_arithmetic_under_the_same_names_is_skipped(old, new, tmp_path, monkeypatch):
    config = tiny_model("llama4_text").config
    model = edited("llama4", old, new, tmp_path, monkeypatch).Llama4ForCausalLM(config)
    expected = train_once(model, batch())
    assert BLOCK in apply(model).skipped
    assert_same(train_once(model, batch()), expected)
