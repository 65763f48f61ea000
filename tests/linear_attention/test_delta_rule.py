"""The chunked delta rule against the recurrence in float64."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld._linear_attention import passes
from harness.calls import assert_same_bits, relative_error
from harness.ops.linear_attention import BY_TOKEN, FUSED_HEADS, rule_call, stateless, tokens_of

pytestmark = pytest.mark.unsanitized

NAMES = ["gdn_chunked", "chunked_delta_rule"]
BF16_AND_FP32 = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


def on(device, call):
    return call.map(lambda tensor: tensor.to(device))


def sizes_for(device):
    """The CPU's path is the same for any size."""
    return FUSED_HEADS if device.type == "cuda" else {}


def assert_exact(call, device, fp32_limit=1e-5):
    """The truth is computed on the CPU, where `call` is."""
    results, truth = on(device, call).run(), call.truth()
    assert results.keys() == truth.keys()
    for name, result in results.items():
        limit = 2e-2 if name in call.differentiable else 1e-2
        limit = fp32_limit if call.tensors["v"].dtype == torch.float32 else limit
        assert relative_error(result.cpu(), truth[name]) <= limit, name


@pytest.fixture
def small_slabs(monkeypatch):
    """Of a few chunks."""
    monkeypatch.setattr(passes, "SLAB_ELEMENTS", {"cpu": 2**15, "cuda": 2**15})


@BF16_AND_FP32
@pytest.mark.parametrize("rate", [1e-4, 0.3, 16])
@pytest.mark.parametrize("name", NAMES)
def test_any_decay(device, dtype, name, rate):
    assert_exact(rule_call("cpu", dtype, name=name, rows=(1, 140), rates=(rate, rate), **sizes_for(device)), device)


def test_the_models_heads(device):
    assert_exact(rule_call("cpu", rows=(1, 70), layout="vk", **FUSED_HEADS), device)


@BF16_AND_FP32
def test_the_gates_gradient_where_next_to_nothing_survives_a_token(device, dtype):
    call = rule_call("cpu", dtype, rows=(1, 70), rates=(16, 16), **sizes_for(device))
    call = call.with_tensors(a=call.tensors["a"] / 8 + 1, dt_bias=torch.zeros_like(call.tensors["dt_bias"]))
    assert 0 < call.truth()["a"].abs().max() < 1e-5
    assert_exact(call, device)


@BF16_AND_FP32
def test_weak_decays_after_one_that_wipes_the_state(device, dtype):
    call = rule_call("cpu", dtype, name="chunked_delta_rule", rows=(2, 70), rates=(1e-2, 1e-1), **sizes_for(device))
    call.tensors["log_decay"][:, 3] = torch.tensor([-1e5, -torch.inf])[:, None]
    assert_exact(call, device)


@BF16_AND_FP32
@pytest.mark.parametrize("period", [1, 3])
def test_keys_that_repeat_with_beta_near_1(device, dtype, period):
    # A_log's gradient is one sum for each head, and any one of them can cancel by chance.
    call = rule_call("cpu", dtype, rows=(1, 132), rates=(1e-4, 1e-2), **sizes_for(device) | {"value_heads": 8})
    keys = call.tensors["k"][:, :period].repeat(1, 132 // period, 1, 1)
    assert_exact(call.with_tensors(k=keys, b=call.tensors["b"] + 6), device, fp32_limit=5e-5)


@pytest.mark.parametrize("period", [1, 3])
def test_keys_that_repeat_from_no_state(device, period):
    """Each token then erases what a decay would act on, so the decay's gradient has only an absolute error."""
    sizes = {"rows": (1, 264), "rates": (1e-4, 1e-2), **sizes_for(device)}
    usual = stateless(rule_call("cpu", name="chunked_delta_rule", **sizes))
    usual = usual.with_tensors(beta=1 - usual.tensors["beta"] / 64)
    call = usual.with_tensors(k=usual.tensors["k"][:, :period].repeat(1, 264 // period, 1, 1))
    assert_exact(replace(call, differentiable=("q", "k", "v", "beta")), device)
    error = on(device, call).run()["log_decay"].cpu() - call.truth()["log_decay"]
    assert error.norm() <= 2e-2 * usual.truth()["log_decay"].norm()


def test_a_beta_of_0_has_a_gradient(device):
    call = rule_call("cpu", name="chunked_delta_rule", rows=(1, 70), **sizes_for(device))
    call.tensors["beta"][:, ::2] = 0
    assert_exact(call, device)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_gradients_of_any_size(device, size):
    call = rule_call("cpu", rows=(1, 70), **sizes_for(device))
    assert_exact(call.with_inputs(**{name: size * each for name, each in call.upstreams().items()}), device)


@BF16_AND_FP32
def test_long_keys_that_only_the_decay_keeps_in_check(device, dtype):
    call = rule_call("cpu", dtype, name="chunked_delta_rule", rows=(1, 64), **sizes_for(device))
    keys, log_decay = call.tensors["k"][:, :1].repeat(1, 64, 1, 1) * 2, call.tensors["log_decay"] - 8
    assert_exact(call.with_tensors(k=keys, log_decay=log_decay).with_options(l2norm=False), device)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129])
def test_lengths_round_each_chunks_edge(device, length):
    assert_exact(rule_call("cpu", torch.float32, rows=(2, length)), device)
    assert_exact(stateless(rule_call("cpu", rows=(1, length), **sizes_for(device))), device)


@BF16_AND_FP32
@pytest.mark.usefixtures("small_slabs")
def test_packed_lengths_round_each_chunks_edge(device, dtype):
    bounds = torch.tensor([2, 0, 63, 64, 0, 0, 65, 1, 129, 0]).cumsum(0).tolist()
    assert_exact(rule_call("cpu", dtype, rows=(bounds[-1] + 5,), bounds=bounds, **sizes_for(device)), device)


def test_hundreds_of_short_sequences(device):
    lengths = torch.randint(4, (600,), generator=torch.Generator().manual_seed(0))
    bounds = [0, *lengths.cumsum(0).tolist()]
    assert_exact(stateless(rule_call("cpu", rows=(bounds[-1],), bounds=bounds, **sizes_for(device))), device)


def in_segments(name, length=512):
    """The reference, without keeping every token's state."""

    def run(initial_state, return_state, **arguments):
        by_token = {key: arguments.pop(key).split(length, 1) for key in BY_TOKEN if key in arguments}
        outs = []
        for segment in zip(*by_token.values(), strict=True):
            inputs = dict(zip(by_token, segment, strict=True), initial_state=initial_state, return_state=True)
            scan = checkpoint(getattr(arcweld.reference, name), **inputs, **arguments, use_reentrant=False)
            outs, initial_state = [*outs, scan.out], scan.state
        return arcweld.Scan(out=torch.cat(outs, 1), state=initial_state)

    return run


@pytest.mark.usefixtures("small_slabs")
def test_a_long_sequence_in_many_slabs(device):
    assert_exact(rule_call("cpu", torch.float32, rows=(1, 2100), heads=1, value_heads=2, rates=(1e-4, 1)), device)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
def test_32768_tokens(gpu):
    call = rule_call("cpu", rows=(1, 32_768), rates=(1e-4, 1), **FUSED_HEADS)
    assert_exact(replace(call, reference=in_segments("gdn_chunked")), gpu)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)], ids=["bf16", "fp32"])
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_a_prefill_and_then_decoding_is_one_long_pass(device, layout, dtype, limit):
    call = rule_call(device, dtype, rows=(2, 75), layout=layout, **sizes_for(device))
    whole, prefill = call.forward(), tokens_of(call, slice(70)).forward()
    rest = tokens_of(call, slice(70, None)).without("initial_state").tensors
    decoded = arcweld.gdn_decode(**rest, state=prefill.state, state_layout=layout)
    assert relative_error(torch.cat([prefill.out, decoded], 1), whole.out.double()) < limit
    assert relative_error(prefill.state, whole.state.double()) < limit


def test_q_k_and_v_may_be_slices_of_one_tensor(device):
    call = rule_call(device, key_size=128, value_size=128)
    q, k, v = torch.cat([call.tensors[name] for name in "qkv"], 2).split([2, 2, 4], 2)
    assert_same_bits(call.with_tensors(q=q, k=k, v=v).run(), call.run())


def test_backward_keeps_only_the_inputs():
    call, saved = rule_call("cpu", rows=(1, 200)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda _: None):
        call.function(**call.leaves(), **call.options)
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in call.tensors.values())


class KernelCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("batch", "launches"), [((1,), 3), ((), 4)], ids=["rows", "packed"])
def test_a_chunk_adds_only_its_step_of_the_scan(batch, launches):
    def count(chunks):
        call = stateless(rule_call("cpu", rows=(*batch, 64 * chunks)))
        options = {"cu_seqlens": None, "initial_state": None, "scale": None, "l2norm": True, **call.options}
        with KernelCounter() as counter:
            passes.run_forward("op", options | call.tensors | {"out": call.upstream["out"], "state": None})
        return counter.count

    assert count(12) - count(2) == 10 * launches


@pytest.mark.parametrize("size", ["heads", "key_size", "value_size"])
def test_a_size_of_zero(device, size):
    results = rule_call(device, **{size: 0, "value_heads": 0 if size == "heads" else 4}).run()
    assert not any(result.any() for result in results.values())
