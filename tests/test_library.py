"""What every op gets from its declaration: its registration with PyTorch, and its place in a compiled graph."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import arcweld
from arcweld._library import Op, dispatch, like
from harness.calls import Call, assert_same_bits, changed
from harness.layouts import stored_transposed
from harness.ops import OPS
from harness.ops.distill import linear_distill_call
from harness.ops.experts import linear_call, mlp_call
from harness.ops.head import frozen, head_call, head_loss_call, head_stats_call
from harness.ops.loss import cross_entropy_call, distill_call, grpo_call, stats_call, z_loss_call
from harness.ops.norm import norm_call
from harness.ops.pointwise import writing_call
from harness.ops.policy import policy_call
from harness.tokens import with_temperatures

pytestmark = pytest.mark.unsanitized


class Recorder(TorchDispatchMode):
    """Collects the calls of our registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "arcweld":
            is_preparation = any(name in func.name() for name in ("pack_adapters", "fp8_quantize"))
            is_forward = "grad_" not in str(func._schema) and not is_preparation
            leaf = lambda tensor: tensor.detach().requires_grad_(is_forward and tensor.requires_grad)  # noqa: E731
            self.calls.append((func, tree_map_only(torch.Tensor, leaf, args)))
        return func(*args, **(kwargs or {}))


def keeping_logits(call):
    """opcheck compares what is kept. That is never written for an ignored token, and on the CPU only in part."""
    call = call.with_tensors(target=call.tensors["target"].clamp(min=0))
    return call.with_options(recompute=call.tensors["hidden"].is_cpu, softcap=30.0)


def for_inference(call):
    return replace(call, differentiable=())


def function_call(function, device, dtype=torch.float32):
    return Call(lambda x: {"output": function(x)}, None, {"x": torch.arange(4, device=device).to(dtype)})


# The first four replace the shared calls of those names, which have ignored tokens.
MAKERS = {op.name: op.make for op in OPS} | {
    "linear_logp_kept": changed(changed(head_stats_call, with_temperatures), keeping_logits),
    "linear_cross_entropy": changed(head_loss_call, frozen),
    "linear_cross_entropy_kept": changed(head_loss_call, keeping_logits),
    "linear_distill_loss": changed(linear_distill_call, frozen),
    "a loss for each token": partial(cross_entropy_call, reduction="none"),
    "a loss for inference": changed(grpo_call, for_inference),
    "experts for inference": changed(mlp_call, for_inference),
    "transposed weight": lambda device: stored_transposed(linear_call(device), "weight"),
    "transposed experts": lambda device: stored_transposed(mlp_call(device), "gate_up", "down"),
    "from counts": partial(function_call, lambda x: arcweld.MoePlan.from_counts(x, 100).ends, dtype=torch.int64),
}


@pytest.mark.parametrize("name", MAKERS)
def test_passes_opcheck(device, name):
    with Recorder() as recorder:
        MAKERS[name](device).run()
    assert recorder.calls
    for op, args in recorder.calls:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_a_misspelt_argument_is_refused():
    op = Op("misspelt(Tensor x, float scale) -> Tensor out", results={"out": like("x")})
    with pytest.raises(KeyError, match="scael"):
        op(x=torch.ones(1), scael=1.0)


def test_takes_batched_gradients(device):
    x = torch.randn(3, 8, device=device)
    jacobian = partial(torch.autograd.functional.jacobian, arcweld.activation, x)
    assert torch.equal(jacobian(vectorize=True), jacobian())


def test_records_nothing_in_inference_mode(device):
    weight = torch.ones(8, device=device, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert not arcweld.rms_norm(torch.ones(2, 8, device=device), weight).requires_grad


def test_keeps_no_history_of_an_argument_that_gets_no_gradient():
    angles = torch.ones(2, 4, requires_grad=True) * 2
    alive = weakref.ref(angles)
    out = arcweld.rotary(torch.ones(2, 1, 8, requires_grad=True), angles.cos(), angles.sin())
    del angles
    assert out.requires_grad
    assert alive() is None


def test_shows_in_a_profile():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        arcweld.rms_norm(torch.ones(2, 8))
    assert "arcweld::rms_norm" in [event.name for event in profile.events()]


def test_a_compiled_write_takes_a_negated_view(device):
    negated = torch.randn(3, 8, dtype=torch.cfloat, device=device).conj().imag
    torch.compiler.reset()
    assert torch.equal(torch.compile(arcweld.add, backend="aot_eager", fullgraph=True)(negated, negated), 2 * negated)


def compile_counted(function, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def schedule(step):
    return 0.05 + step / 70


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (head_call, ["temperature", "logit_scale", "softcap"]),
        (head_loss_call, ["divisor", "label_smoothing", "z_loss"]),
        (stats_call, ["temperature"]),
        (cross_entropy_call, ["divisor", "label_smoothing"]),
        (z_loss_call, ["divisor"]),
        (distill_call, ["temperature", "teacher_temperature"]),
        (grpo_call, ["temperature", "kl_coef"]),
        (policy_call, ["kl_coef", "eps_low", "eps_high", "divisor"]),
        (partial(writing_call, "fill_", ("out",)), ["value"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_number_that_changes_each_step_takes_two_graphs(device, make, names):
    call = make(device)
    compiled, counter = compile_counted(call.function)
    for step in range(10):
        call = call.with_options(**{name: schedule(step + index) for index, name in enumerate(names)})
        assert_same_bits(call.run(compiled), call.run())
    assert counter.frame_count == 2


@pytest.mark.parametrize("make", [head_loss_call, cross_entropy_call])
@pytest.mark.parametrize("source", ["a size", "an int"])
def test_a_whole_divisor_that_changes_each_step_takes_two_graphs(device, make, source):
    function = make(device).function

    def divided(target, count, **others):
        return function(target=target, **others, divisor=target.shape[0] if source == "a size" else count)

    compiled, counter = compile_counted(divided)
    for count in range(2, 12):
        call = make(device, rows=(count if source == "a size" else 5,)).with_options(count=count)
        assert_same_bits(call.run(compiled), call.run(divided))
    assert counter.frame_count == 2


def test_with_dynamic_shapes_a_number_may_leave_its_default(device):
    call = head_loss_call(device)
    compiled, counter = compile_counted(call.function, dynamic=True)
    for step in range(4):
        call = call.with_options(label_smoothing=step / 10)
        assert_same_bits(call.run(compiled), call.run())
    assert counter.frame_count <= 2


def test_a_number_that_changes_reaches_a_backward_pass_that_is_not_compiled(device):
    torch.compiler.reset()
    compiled = torch.compile(arcweld.linear_logp, backend="eager", fullgraph=True)
    for step in range(3):
        call = head_call(device).with_options(temperature=1 + schedule(step))
        assert_same_bits(call.run(compiled), call.run())


@pytest.mark.parametrize("make", [head_loss_call, partial(norm_call, "add_rms_norm")])
def test_compiled_autograd_traces_backward_whole(device, make):
    call = make(device)
    expected, leaves = call.run(), call.leaves()
    output = call.function(**leaves, **call.options)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        results = call.differentiate(output, leaves)
    assert_same_bits(results, expected)


def test_a_number_that_changes_is_not_replayed_from_a_cuda_graph(gpu):
    def scaled(hidden, **others):
        return arcweld.linear_logp(hidden * 2, **others) * 4

    torch.compiler.reset()
    compiled = torch.compile(scaled, fullgraph=True, mode="reduce-overhead")
    for step in range(8):
        call = head_call(gpu).with_options(temperature=1 + schedule(step))
        assert_same_bits(call.run(compiled), call.run(scaled))


def test_the_compilers_disk_cache_tells_releases_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    copy = partial(Op, results={"out": like("x")}, run=lambda args: args["out"].copy_(args["x"]))
    backward = Op(
        "released_backward(Tensor grad_out, int slope) -> Tensor grad_x",
        results={"grad_x": like("grad_out")},
        run=lambda args: args["grad_x"].copy_(args["grad_out"] * args["slope"]),
    )

    def slope_of(op):
        torch.compiler.reset()
        x = torch.ones((), requires_grad=True)
        return torch.autograd.grad(torch.compile(lambda x: op(x=x), fullgraph=True)(x), x)[0].item()

    for slope in (2, 3):
        monkeypatch.setattr(dispatch, "_VERSION", f"0_{slope}")
        op = copy("released(Tensor x) -> Tensor out", backward=backward, keep=lambda _, slope=slope: {"slope": slope})
        assert slope_of(op) == slope
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        assert slope_of(op) == slope
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
