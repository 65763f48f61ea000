"""A release of transformers whose code differs under the same names keeps its own arithmetic."""

import linecache

import pytest
import torch

from arcweld.integrations.transformers import apply
from harness.models import batch, tiny_model
from harness.releases import edited
from harness.steps import assert_same, train_once

pytestmark = pytest.mark.filterwarnings("ignore:Arcweld leaves")

# What a later release might do under the same names. The first two differ only at values that no probe would try.
EDITS = {
    "model.norm": ("variance = hidden_states.pow(2)", "variance = hidden_states.clamp(max=1e4).pow(2)"),
    "model.layers.0.mlp": ("* self.up_proj(x)", "* self.up_proj(x).clamp(max=1e4)"),
    "model.layers.0.input_layernorm": ("torch.rsqrt(variance + self", "torch.rsqrt(2 * variance + self"),
    "model.layers.0.self_attn": ("torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)"),
    "model.layers.0": ("residual + hidden_states", "residual - hidden_states"),
}


def edited_model(old, new, folder, monkeypatch):
    release = edited("qwen3_moe", old, new, folder, monkeypatch)
    return release.Qwen3MoeForCausalLM(tiny_model("qwen3_moe", use_cache=False, output_router_logits=False).config)


def test_attention_that_writes_to_its_input_before_projecting_it(tmp_path, monkeypatch):
    line = "input_shape = hidden_states.shape[:-1]"
    model = edited_model(line, f"{line}; hidden_states[..., 0] = 1", tmp_path, monkeypatch)
    expected = train_once(model, batch())
    assert not apply(model).skipped
    assert_same(train_once(model, batch()), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cos, sin = position_embeddings", "sin, cos = position_embeddings"),
        ("cos, sin = position_embeddings", "cos, sin = position_embeddings; key_states = key_states.clamp(max=1)"),
        ("cos, sin = position_embeddings", "cos, sin = position_embeddings; value_states = self.k_norm(value_states)"),
        ("down_proj = self.down_proj(", "x = x.tanh(); down_proj = self.down_proj("),
        ("hidden_states=hidden_states,", "hidden_states,"),
        ("hidden_states=hidden_states,", "hidden_states=residual,"),
        ("self.k_norm(self.k_proj(", "self.k_norm(self.v_proj("),
        ("self.o_proj(attn_output)", "self.o_proj(attn_output) + hidden_states"),
        ("attn_output = attn_output.reshape(", "attn_output = (attn_output * hidden_states[..., :1, None]).reshape("),
    ],
)
def test_a_block_that_does_something_else(old, new, tmp_path, monkeypatch):
    model = edited_model(old, new, tmp_path, monkeypatch)
    expected = train_once(model, batch())
    assert "linear" in apply(model).replaced
    assert_same(train_once(model, batch()), expected)


def test_a_projection_inside_a_block_stays_there(tmp_path, monkeypatch):
    line = "value_states = self.v_proj("
    model = edited_model(line, f"with torch.no_grad(): {line}", tmp_path, monkeypatch)
    expected = train_once(model, batch())
    apply(model)
    assert_same(train_once(model, batch()), expected)


@pytest.mark.parametrize(
    "look",
    [
        "with torch.no_grad(): self.seen = logits.argmax(-1)",
        "with torch.no_grad(): self.seen = (2 * logits).max()",
        "self.seen = logits != 0",
    ],
)
def test_a_forward_that_looks_at_its_logits_before_its_loss(look, tmp_path, monkeypatch):
    line = "        loss = None\n"
    model = edited_model(line, f"        {look}\n{line}", tmp_path, monkeypatch)
    expected = train_once(model, batch()) | {"seen": model.seen}
    assert "loss" in apply(model).replaced
    assert_same(train_once(model, batch()) | {"seen": model.seen}, expected)


def test_an_autograd_function_never_gets_logits_without_their_gradient(tmp_path, monkeypatch):
    class Penalty(torch.autograd.Function):
        forward = staticmethod(lambda _ctx, logits: logits.sum())

    line = "        aux_loss = None\n"
    model = edited_model(line, f"        loss = loss + self.penalty(logits)\n{line}", tmp_path, monkeypatch)
    model.penalty = Penalty.apply
    apply(model)
    with pytest.raises(RuntimeError, match="pass keep_logits=True"):
        model(**batch())
    apply(model, keep_logits=True)
    assert model(**batch()).loss.isfinite()


def test_a_norm_over_a_dimension_that_it_counts_from_the_first(tmp_path, monkeypatch):
    """Queries and keys have one more than the stream."""
    model = edited_model(".pow(2).mean(-1,", ".pow(2).mean(2,", tmp_path, monkeypatch)
    expected = train_once(model, batch())
    apply(model)
    assert_same(train_once(model, batch()), expected)


def test_a_source_file_that_has_changed_since_its_import_is_not_trusted(tmp_path, monkeypatch):
    model = edited_model(*EDITS["model.layers.0"], tmp_path, monkeypatch)
    path = tmp_path / "modeling_qwen3_moe.py"
    path.write_text(path.read_text().replace(*reversed(EDITS["model.layers.0"])))
    linecache.clearcache()
    assert "can't be read" in apply(model).skipped["model.layers.0"]


@pytest.mark.parametrize("name", EDITS)
def test_other_arithmetic_under_the_same_names_is_skipped(name, tmp_path, monkeypatch):
    model = edited_model(*EDITS[name], tmp_path, monkeypatch)
    expected = train_once(model, batch())
    report = apply(model)
    assert name in report.skipped
    assert "loss" in report.replaced
    assert_same(train_once(model, batch()), expected)
