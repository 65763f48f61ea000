"""`token_logps` against the softmax of a model's own logits."""

from contextlib import nullcontext

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

import arcweld
from arcweld.integrations.transformers import apply, token_logps
from harness.models import VOCAB, batch, tiny_model, with_lora
from harness.op_counts import OpCounter, spy_on
from harness.steps import assert_same, gradients, relative_error

pytestmark = pytest.mark.filterwarnings("error:Arcweld leaves")

MODELS = {
    "qwen3": {},
    "gemma2": {},
    "mixtral": {},
    # Its config has a soft cap, which its forward doesn't apply.
    "gemma3": {"final_logit_softcapping": 2.0},
    "gpt2": {},
    "phi": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
}


def from_logits(model, input_ids, attention_mask, labels, temperature=1.0):
    log_p = (model(input_ids, attention_mask=attention_mask).logits[:, :-1].float() / temperature).log_softmax(-1)
    target = labels[:, 1:]
    is_live = (target != -100) & attention_mask[:, :-1].bool() & attention_mask[:, 1:].bool()
    logp, entropy = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return logp * is_live, entropy * is_live, log_p.argmax(-1).where(is_live, -1)


def with_gradients(model, logp, entropy):
    model.zero_grad()
    (logp.sum() + 0.5 * entropy.sum()).backward()
    flat = torch.cat([each.flatten() for each in gradients(model).values()])
    return {"logp": logp, "entropy": entropy, "gradients": flat}


@pytest.mark.parametrize("family", MODELS)
def test_any_causal_lm(family, device):
    model, inputs = tiny_model(family, device, **MODELS[family]).eval(), batch(device)
    logp, entropy, argmax = from_logits(model, **inputs, temperature=0.7)
    with OpCounter() as counter:
        stats = token_logps(model, **inputs, temperature=0.7, argmax=True)
    assert_same(with_gradients(model, stats.logp, stats.entropy), with_gradients(model, logp, entropy))
    assert torch.equal(stats.argmax, argmax)
    assert not {(3, 12, VOCAB), (36, VOCAB)} & counter.shapes
    assert model(inputs["input_ids"]).logits.shape == (3, 12, VOCAB)


def wrap_in_lora(model):
    return with_lora(model, target_modules=["v_proj", "lm_head"])


@pytest.mark.parametrize(
    "wrap",
    [lambda model: model, wrap_in_lora, lambda model: torch.compile(model, backend="aot_eager")],
    ids=["bare", "lora", "compiled"],
)
def test_a_patched_and_wrapped_model_scores_its_own_inputs(wrap):
    torch.compiler.reset()
    model, inputs = tiny_model("llama", num_hidden_layers=1), batch()
    apply(model)
    model = wrap(model)
    for _ in range(2):
        logp, entropy, _ = from_logits(model, inputs["input_ids"], inputs["attention_mask"], inputs["input_ids"])
        stats = token_logps(model, inputs["input_ids"], inputs["attention_mask"])
        assert_same(with_gradients(model, stats.logp, stats.entropy), with_gradients(model, logp, entropy))


def test_the_head_follows_an_autocast_that_wraps_the_forward():
    model, tokens = tiny_model("llama"), batch()["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        expected = token_logps(model, tokens, entropy=False)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert torch.equal(token_logps(model, tokens).logp, expected.logp)
    assert expected.entropy is None


def test_other_inputs_reach_the_model():
    model, tokens, positions = tiny_model("llama"), batch()["input_ids"][:1], torch.arange(12)[None] * 3
    expected = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
    assert relative_error(-token_logps(model, tokens, position_ids=positions).logp.mean(), expected) < 1e-5


def test_one_token_has_nothing_to_score():
    assert token_logps(tiny_model("llama"), torch.tensor([[5]])).logp.shape == (1, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda z: z + z, "add"),
        (lambda z: z[..., :-1], "indexing"),
        (torch.sigmoid, "sigmoid"),
        (lambda z: z * -2, "mul"),
    ],
)
def test_a_model_that_does_more_to_its_logits_computes_them_and_is_restored(change, cause):
    model, inputs = tiny_model("llama"), batch()
    own_forward = model.forward

    def forward(*args, **kwargs):
        output = own_forward(*args, **kwargs)
        output.logits = change(output.logits)
        return output

    model.forward = forward
    logp, entropy, _ = from_logits(model, **inputs)
    with pytest.warns(UserWarning, match=f"the model's logits go through {cause}"):
        stats = token_logps(model, **inputs)
    assert_same(with_gradients(model, stats.logp, stats.entropy), with_gradients(model, logp, entropy))
    assert model.forward is forward
    assert isinstance(model.lm_head, torch.nn.Linear)


def test_a_hook_on_the_head_gets_logits():
    model, inputs = tiny_model("llama"), batch()
    model.lm_head.register_forward_hook(lambda _module, _args, logits: logits / 4)
    with pytest.warns(UserWarning, match="its head has a hook"):
        assert relative_error(token_logps(model, **inputs).logp, from_logits(model, **inputs)[0]) < 1e-5


@pytest.mark.parametrize("needs_logits", [False, True])
@pytest.mark.parametrize("has_support", [False, True])
def test_the_heads_other_statistics(needs_logits, has_support, device):
    model, inputs = tiny_model("gemma2", device).eval(), batch(device)
    ids = (inputs["input_ids"][..., None] + torch.tensor([3, 0, 8, 5], device=device)) % VOCAB
    ids[0, ::2, 2] = -1
    options = {"temperature": torch.tensor([[0.7], [1.0], [1.3]], device=device), "top_k": 3, "argmax": True}
    options |= {"mean_logit": True, "collision": True, "support": ids[:, 1:, :3] if has_support else None}

    def results(stats):
        finite = (each.nan_to_num(neginf=0) for each in (stats.logp, stats.lse, stats.ids_logp, stats.top_logp))
        return vars(stats) | {"gradients": torch.autograd.grad(sum(map(torch.sum, finite)), list(model.parameters()))}

    hidden = model.model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state[:, :-1]
    head = hidden, model.lm_head.weight, inputs["labels"][:, 1:]
    expected = results(arcweld.reference.linear_token_stats(*head, softcap=2.0, ids=ids[:, 1:], **options))
    if needs_logits:
        model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="its head has a hook") if needs_logits else nullcontext():
        stats = token_logps(model, **inputs, ids=ids, **options)
    torch.testing.assert_close(results(stats), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"recompute": True}])
def test_recompute_is_none_by_default(options):
    with spy_on("linear_token_stats") as op:
        token_logps(tiny_model("llama"), batch()["input_ids"], **options)
    assert op.call_args.kwargs["recompute"] is options.get("recompute")


def test_no_document_predicts_the_next():
    model, tokens = tiny_model("llama"), batch()["input_ids"][:1]
    packed = token_logps(model, tokens, position_ids=torch.cat([torch.arange(5), torch.arange(7)])[None]).logp
    first, second = (token_logps(model, each).logp for each in tokens.split([5, 7], 1))
    torch.testing.assert_close(packed, torch.cat([first, torch.zeros(1, 1), second], 1))


def test_every_one_of_shift_labels_is_scored():
    model, tokens, targets = tiny_model("llama"), batch()["input_ids"], batch(seed=1)["labels"]
    expected = -torch.nn.functional.cross_entropy(model(tokens).logits.mT, targets, reduction="none")
    torch.testing.assert_close(token_logps(model, tokens, shift_labels=targets).logp, expected)


@pytest.mark.parametrize(("wrong", "right"), [("temprature", "temperature"), ("position_id", "position_ids")])
def test_a_misspelt_keyword_is_refused(wrong, right):
    with pytest.raises(TypeError, match=f"takes '{wrong}'. Did you mean '{right}'"):
        token_logps(tiny_model("llama"), batch()["input_ids"], **{wrong: 1})


def test_hooks_that_look_only_in_tuples_find_every_result():
    """As those of DeepSpeed's ZeRO-3 do, which put their own tensors in the place of what they find."""
    model, seen = tiny_model("llama"), []
    model.register_forward_hook(
        lambda _module, _args, output: (
            seen.extend(each if each is None else each.clone() for each in output) or tuple(seen)
        )
    )
    stats = token_logps(model, batch()["input_ids"], argmax=True)
    assert list(map(id, seen)) == list(map(id, vars(stats).values()))


def test_bad_arguments():
    model, tokens = tiny_model("llama"), batch()["input_ids"]
    with pytest.raises(ValueError, match=r"input_ids must have shape \[B, S\], but has shape \[12\]"):
        token_logps(model, tokens[0])
    with pytest.raises(ValueError, match=r"labels must have shape \[3, 12\] like input_ids, but has shape \[3, 11\]"):
        token_logps(model, tokens, labels=tokens[:, 1:])
    with pytest.raises(ValueError, match=r"ids must have shape \[3, 11, K\] or \[3, 12, K\], but has shape \[3, 12\]"):
        token_logps(model, tokens, ids=tokens)
    with pytest.raises(ValueError, match=r"gives logits for \[3, 2\] tokens, not \[3, 12\]"):
        token_logps(model, tokens, logits_to_keep=2)
    with pytest.raises(ValueError, match="must be a causal LM with a head, but is a LlamaModel"):
        token_logps(model.model, tokens)
