"""The heads and losses that `arcweld.integrations.trl` replaces, against the installed TRL's."""

import functools
import re
import weakref
from contextlib import contextmanager
from importlib import import_module, metadata
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import torch

from arcweld import integrations
from harness.calls import relative_error
from harness.models import VOCAB, tiny_model
from harness.op_counts import spy_on
from harness.steps import assert_same
from harness.trl import restoring_hooks

# Their heads have a bias, a logit scale and a soft cap.
FAMILIES = ["phi", "cohere", "gemma2"]

pytestmark = [
    pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL"),
    pytest.mark.filterwarnings("error:Arcweld leaves"),
]


@pytest.fixture(autouse=True)
def utils():
    """The module that holds TRL's hook for log-probs."""
    with restoring_hooks():
        yield import_module("trl.trainer.utils")


@pytest.fixture
def calls():
    with spy_on("linear_token_stats") as op:
        yield op.call_args_list


def fused_model(utils, model, outputs=("log_probs", "entropy"), **options):
    """The model with TRL's head, and its inputs. The second row's labels are the likeliest tokens."""
    utils.add_fused_lm_head(model, temperature=0.7, outputs=outputs, **options)
    tokens = torch.randint(VOCAB, (2, 9), device=model.device)
    labels = tokens.clone()
    with torch.no_grad():
        labels[1, 1:] = model(tokens).logits[1, :-1].argmax(-1)
    labels[0, :4] = -100
    return model, {"input_ids": tokens, "labels": labels}


def results_of(model, inputs):
    output = model(**inputs, fused_lm_head=True)
    loss = output.loss - 0.1 * sum(output[name].mean() for name in ("entropy", "score_log_probs") if name in output)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    results = {**output, "gradients": torch.cat([gradient.flatten() for gradient in gradients])}
    return {name: value.detach() for name, value in results.items()}


def assert_apply_changes_nothing(model, inputs, tolerance=1e-5):
    own = results_of(model, inputs)
    integrations.trl.apply()
    ours = results_of(model, inputs)
    assert ours.keys() == own.keys()
    for name, value in own.items():
        assert (ours[name].shape, ours[name].dtype) == (value.shape, value.dtype), name
        assert relative_error(ours[name], value.double()) <= tolerance, name
    return ours


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "outputs", [("log_probs",), ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")]
)
def test_agrees_with_trls_own_head(device, utils, calls, family, outputs):
    results = assert_apply_changes_nothing(*fused_model(utils, tiny_model(family, device), outputs))
    assert len(calls) == 1
    assert "is_top1" not in outputs or results["is_top1"][1].all()


@pytest.mark.parametrize("cast_lm_head_to_fp32", [False, True])
def test_follows_autocast_and_an_fp32_head(device, utils, calls, cast_lm_head_to_fp32):
    model = tiny_model("phi", device).to(torch.bfloat16 if cast_lm_head_to_fp32 else torch.float32)
    model, inputs = fused_model(utils, model, cast_lm_head_to_fp32=cast_lm_head_to_fp32)
    with torch.autocast(device.type, torch.bfloat16):
        # TRL rounds its logits to bf16 under autocast, and Arcweld doesn't.
        assert_apply_changes_nothing(model, inputs, tolerance=2 * torch.finfo(torch.bfloat16).eps)
    assert len(calls) == 1


def test_follows_the_transformers_integration(device, utils, calls):
    own = results_of(*fused_model(utils, tiny_model("qwen3", device)))
    model = tiny_model("qwen3", device)
    integrations.transformers.apply(model)
    integrations.trl.apply()
    assert_same(results_of(*fused_model(utils, model)), own)
    assert len(calls) == 1


def test_no_rows_give_a_differentiable_zero(device, utils, calls, monkeypatch):
    # As on a GPU, TRL then drops the masked tokens before the head.
    monkeypatch.setattr(utils, "_use_triton", lambda _: True)
    model, inputs = fused_model(utils, tiny_model("phi", device))
    inputs["labels"].fill_(-100)
    integrations.trl.apply()
    results = results_of(model, inputs)
    assert [call.args[0].shape for call in calls] == [(0, 32)]
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("is_compact", [False, True])
@pytest.mark.parametrize("names", ["support_ids", "score_ids", "support_ids score_ids"])
def test_sets_of_ids(device, utils, calls, monkeypatch, names, is_compact):
    monkeypatch.setattr(utils, "_use_triton", lambda _: is_compact)
    model, inputs = fused_model(utils, tiny_model("gemma2", device))
    ids = (inputs["labels"][..., None] + torch.tensor([5, 0, 9, 2], device=device)) % VOCAB
    ids[0, ::2, 2:] = -1
    assert_apply_changes_nothing(model, inputs | dict.fromkeys(names.split(), ids))
    assert len(calls) == 1


def test_a_support_that_lacks_its_target_or_is_empty(utils):
    model, inputs = fused_model(utils, tiny_model("phi"))
    support = (inputs["labels"][..., None] + torch.tensor([1, 2])) % VOCAB
    support[1, -1] = -1
    own = model(**inputs, support_ids=support, fused_lm_head=True).log_probs
    integrations.trl.apply()
    torch.testing.assert_close(model(**inputs, support_ids=support, fused_lm_head=True).log_probs, own)


@pytest.mark.parametrize(
    ("dtype", "output", "cause"), [(torch.float64, "entropy", "float64"), (None, "new", "for new")]
)
def test_what_the_op_lacks_goes_to_trl_with_a_warning(utils, calls, dtype, output, cause):
    model, inputs = fused_model(utils, tiny_model("phi").to(dtype).requires_grad_(False), ("log_probs", output))
    own = model(**inputs, fused_lm_head=True).log_probs
    integrations.trl.apply()
    with pytest.warns(UserWarning, match=f"leaves a loss to TRL: .*{cause}"):
        assert torch.equal(model(**inputs, fused_lm_head=True).log_probs, own)
    assert not calls


def two_heads(device="cpu"):
    """The arguments of `_chunked_divergence_loss`, for a teacher that is wider than its student."""
    torch.manual_seed(0)
    arguments = {"completion_mask": torch.randint(2, (3, 5), device=device), "temperature": 1.5}
    for owner, width, scale, cap in ("student", 16, 0.7, 3.0), ("teacher", 24, 0.4, 5.0):
        shapes = {"hidden_states": (3, 5, width), "lm_head_weight": (VOCAB, width), "lm_head_bias": (VOCAB,)}
        for name, shape in shapes.items():
            arguments[f"{owner}_{name}"] = torch.randn(shape, device=device, requires_grad=True)
        arguments |= {f"{owner}_logit_scale": scale, f"{owner}_final_logit_softcapping": cap}
    return arguments


def distillation_results(arguments, between=lambda: None):
    loss, entropy, count = resolve_name("trl.trainer.distillation_trainer:_chunked_divergence_loss")(**arguments)
    between()
    leaves = {name: arguments[f"student_{name}"] for name in ("hidden_states", "lm_head_weight", "lm_head_bias")}
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"loss": loss, "entropy": entropy, "count": count} | dict(zip(leaves, gradients, strict=True))


@pytest.mark.parametrize(("beta", "count"), [(0.0, None), (0.3, 40), (1.0, torch.tensor(12.5))])
def test_the_distillation_head(device, beta, count):
    arguments = two_heads(device) | {"beta": beta, "num_items_in_batch": count}
    own = distillation_results(arguments)
    integrations.trl.apply()
    with spy_on("linear_distill_loss") as op:
        assert_same(distillation_results(arguments), own, 1e-5)
    assert op.call_count == 1
    arguments["completion_mask"].zero_()
    assert not any(each.any() for each in distillation_results(arguments).values())


def test_what_zero3_frees_after_forward_is_gathered_again(utils, monkeypatch):
    """A stand-in. The tests with DeepSpeed itself run where it is installed."""
    arguments = two_heads() | {"beta": 0.5}
    own = distillation_results(arguments)
    whole = {each: each.data for name, each in arguments.items() if "lm_head" in name}

    @contextmanager
    def gather(*parameters):
        for parameter in parameters:
            parameter.data = whole[parameter].clone()
        yield
        for parameter in parameters:
            memories.append(weakref.ref(parameter.untyped_storage()))
            parameter.data = torch.empty(0)

    def assert_freed():
        assert [memory() for memory in memories] == [None] * 4

    memories = []
    for parameter in whole:
        parameter.data, parameter.ds_status = torch.empty(0), None
    monkeypatch.setattr(utils, "maybe_gather_lm_head_ctx", gather)
    integrations.trl.apply()
    assert_same(distillation_results(arguments, assert_freed), own, 1e-5)


@pytest.mark.parametrize("trainer", ["gkd:GKDTrainer", "gold:GOLDTrainer"])
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.2, "temperature": 2.0},
        {"beta": 0, "labels": None},
        {"beta": 1, "reduction": "sum"},
        {"reduction": "mean", "num_items_in_batch": torch.tensor(50)},
    ],
    ids="+".join,
)
def test_the_loss_on_logits(device, trainer, options):
    trainer = resolve_name(f"trl.experimental.{trainer}")
    logits, teacher = torch.randn(2, 3, 5, VOCAB, device=device)
    labels = torch.randint(2, (3, 5), device=device) * -100

    def results():
        loss = trainer.generalized_jsd_loss(logits.requires_grad_(), teacher, **{"labels": labels} | options)
        return {"loss": loss, "gradient": torch.autograd.grad(loss, logits)[0]}

    own = results()
    integrations.trl.apply()
    with spy_on("distill_loss") as op:
        assert_same(results(), own, 1e-5)
    assert op.call_count == 1


@pytest.mark.parametrize("options", [{"logits_are_probs": True}, {"reduction": "none"}, {"reduction": "mean"}, {}])
def test_a_loss_on_logits_that_the_op_lacks_goes_to_trl(options):
    trainer, (logits, teacher) = resolve_name("trl.experimental.gold:GOLDTrainer"), torch.rand(2, 3, VOCAB)
    teacher.requires_grad_(not options)
    own = trainer.generalized_jsd_loss(logits, teacher, **options)
    integrations.trl.apply()
    with pytest.warns(UserWarning, match="leaves a loss to TRL"):
        assert torch.equal(trainer.generalized_jsd_loss(logits, teacher, **options), own)


@pytest.mark.parametrize("cause", ["has removed or replaced", "has other parameters"])
def test_a_distillation_loss_that_has_changed_is_left_alone(cause):
    module = import_module("trl.trainer.distillation_trainer")
    function = module._chunked_divergence_loss
    if cause == "has other parameters":
        other = eval("lambda student, teacher: 0", vars(module))
    else:
        other = functools.wraps(function)(lambda *args: 2 * function(*args))
    module._chunked_divergence_loss = other
    with pytest.warns(UserWarning, match=cause):
        integrations.trl.apply()
    assert module._chunked_divergence_loss is other


def test_applying_twice_is_applying_once(utils):
    integrations.trl.apply()
    original = utils._ChunkedLogProbFunction.original
    integrations.trl.apply()
    assert utils._ChunkedLogProbFunction.original is original


@pytest.mark.parametrize("recompute", [None, False, True])
def test_the_last_recompute_reaches_the_ops(utils, calls, recompute):
    integrations.trl.apply(recompute=not recompute)
    integrations.trl.apply(**{} if recompute is None else {"recompute": recompute})
    results_of(*fused_model(utils, tiny_model("phi")))
    with spy_on("linear_distill_loss") as op:
        distillation_results(two_heads() | {"beta": 0.5})
    assert calls[0].kwargs["recompute"] is op.call_args.kwargs["recompute"] is recompute


class OtherFunction:
    @staticmethod
    def forward(ctx, hidden, weight): ...


@pytest.mark.parametrize(("hook", "cause"), [(None, "can't be loaded"), (OtherFunction, "but takes (hidden, weight)")])
def test_an_unknown_hook_is_refused_with_the_version(utils, monkeypatch, hook, cause):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", hook)
    with pytest.raises(RuntimeError, match=f"trl {re.escape(metadata.version('trl'))}: .*{re.escape(cause)}"):
        integrations.trl.apply()
    assert utils._ChunkedLogProbFunction is hook
