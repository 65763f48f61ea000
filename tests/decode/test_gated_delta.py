"""The gated delta rule's results: outputs and states."""

import inspect
import math

import pytest
import torch

from harness.calls import assert_accurate, assert_same_bits, bits, relative_error
from harness.layouts import LAYOUTS
from harness.ops.gated_delta import USUAL, delta_call, pick, with_indices


@pytest.fixture(params=["kv", "vk"])
def layout(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32 state", "bf16 state", "fp16 state"])
def state_dtype(request):
    return request.param


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (256, 256), (64, 512), (192, 96), (1, 1), (255, 7)])
def test_head_sizes(device, layout, state_dtype, key_size, value_size):
    sizes = {"key_size": key_size, "value_size": value_size, "heads": 1, "value_heads": 3}
    assert_accurate(delta_call(device, layout=layout, state_dtype=state_dtype, **sizes))


@pytest.mark.parametrize(
    "options",
    [{"scale": -0.3}, {"l2norm": False}, {"softplus_beta": 0.3}, {"softplus_beta": 2, "softplus_threshold": 0.5}],
    ids=str,
)
def test_options(device, options):
    assert_accurate(delta_call(device, torch.float32).with_options(**options))


def test_each_input_has_its_own_dtype(device):
    call = delta_call(device, torch.float32)
    dtypes = [torch.bfloat16, torch.float16, torch.float32] * 3
    names = [name for name in call.tensors if name != "state"]
    for shift in range(3):
        mixed = {name: call.tensors[name].to(dtypes[index + shift]) for index, name in enumerate(names)}
        assert_accurate(call.with_tensors(**mixed))


def test_extreme_gates_and_a_zero_key(device):
    call = delta_call(device, torch.float32, rows=(6,))
    extremes = torch.tensor([-1e4, -90, -19, 19, 95, 1e4], device=device)[:, None, None]
    call.tensors["a"].copy_(extremes)
    call.tensors["b"].copy_(extremes.flip(0))
    call.tensors["k"][2] = 0
    assert_accurate(call)
    truth = call.truth()
    for name, result in call.with_options(softplus_threshold=math.inf).run().items():
        assert relative_error(result, truth[name]) < 1e-5


def test_a_log_decay_of_minus_infinity_forgets_the_state(device):
    call = delta_call(device, name="gated_delta_rule")
    call.tensors["log_decay"][:, 0] = -math.inf
    blank = call.with_tensors(state=torch.zeros_like(call.tensors["state"]))
    torch.testing.assert_close(call.run(), blank.run(), rtol=0, atol=0)


def test_agrees_with_transformers(device, layout):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    call = delta_call(device, torch.float32, name="gated_delta_rule", layout=layout, tokens=5, **USUAL)
    q, k, v, log_decay, beta, state = call.tensors.values()
    as_kv = (lambda states: states) if layout == "kv" else (lambda states: states.mT)
    # Unwrapped, it is transformers' own code even where flash-linear-attention is installed.
    output, final_state = inspect.unwrap(torch_recurrent_gated_delta_rule)(
        *(q.repeat_interleave(2, dim=2), k.repeat_interleave(2, dim=2), v, log_decay, beta),
        initial_state=as_kv(state),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    results = call.run()
    assert relative_error(results["output"], output.double()) < 1e-5
    assert relative_error(as_kv(results["state"]), final_state.double()) < 1e-5


@pytest.mark.unsanitized
@pytest.mark.parametrize("beta_shift", [0, -6], ids=["usual beta", "small beta"])
def test_a_thousand_steps_do_not_drift(device, layout, beta_shift):
    """With a small beta and a slow decay nothing is forgotten, so a bias in either would add up."""
    sizes = {"heads": 1, "value_heads": 4, "key_size": 128, "value_size": 32}
    call = delta_call(device, torch.float32, rows=(1,), tokens=1000, layout=layout, **sizes)
    call.tensors["b"] += beta_shift
    truth = call.map(torch.Tensor.cpu).truth()
    stepped = call.with_tensors(state=call.tensors["state"].clone())
    output = torch.cat([pick(stepped, (slice(None), slice(t, t + 1))).forward() for t in range(1000)], dim=1)
    state = stepped.tensors["state"]
    assert_same_bits(call.run(), {"output": output, "state": state})
    for head in range(4):
        assert relative_error(output[:, :, head].cpu(), truth["output"][:, :, head]) < 1e-5
        assert relative_error(state[:, head].cpu(), truth["state"][:, head]) < 1e-5


@pytest.mark.parametrize("key_size", [128, 200, 37])
def test_several_tokens_and_step_states_have_the_bits_of_several_calls(device, layout, state_dtype, key_size):
    call = delta_call(device, tokens=5, key_size=key_size, layout=layout, state_dtype=state_dtype)
    state = call.tensors["state"].clone()
    steps = state.new_zeros(3, 4, *state.shape[1:])
    together = call.with_tensors(step_states=steps).run()
    for t in range(5):
        output = pick(call.with_tensors(state=state), (slice(None), slice(t, t + 1))).forward()
        assert torch.equal(bits(output), bits(together["output"][:, t]))
        assert t == 4 or torch.equal(bits(state), bits(steps[:, t]))
    assert torch.equal(bits(state), bits(together["state"]))


@pytest.mark.unsanitized
def test_a_row_has_the_same_bits_in_any_batch(device, layout, state_dtype):
    batch = 130 if device.type == "cuda" else 5
    call = delta_call(device, rows=(batch,), layout=layout, state_dtype=state_dtype, **USUAL)
    together = call.run()
    for count in (1, 2, 4, 16):
        rows = slice(-count, None)
        alone = pick(call, rows).with_tensors(state=call.tensors["state"][rows].clone())
        assert_same_bits(alone.run(), {name: result[rows] for name, result in together.items()})


@pytest.mark.parametrize("batch", [60, 200])
def test_ragged_heads_in_the_wider_tiles(gpu, layout, state_dtype, batch):
    sizes = {"heads": 1, "value_heads": 2, "key_size": 68, "value_size": 72}
    call = delta_call(gpu, rows=(batch,), layout=layout, state_dtype=state_dtype, **sizes)
    call = with_indices(call, slots=[-1 if n % 7 == 0 else batch - n for n in range(batch)])
    state = call.tensors["state"]
    steps = state.new_zeros(batch, 2, *state.shape[1:])
    results = call.with_tensors(step_states=steps).run()
    assert_accurate(call, results)
    live = call.tensors["slots"] >= 0
    assert torch.equal(steps[live, 1], results["state"][call.tensors["slots"][live]])


def test_the_layouts_have_the_same_bits_on_a_gpu(gpu, state_dtype):
    call = delta_call(gpu, key_size=128, value_size=128, state_dtype=state_dtype)
    flipped = call.with_tensors(state=call.tensors["state"].mT.contiguous()).with_options(state_layout="vk").run()
    assert_same_bits(flipped | {"state": flipped["state"].mT}, call.run())


@pytest.mark.parametrize(("slots", "pad_slot"), [([2, -1, -1], -1), ([2, 0, 0], 0), ([2, -7, 99], 99)])
def test_padding_gives_zeros_and_touches_no_state(device, layout, slots, pad_slot):
    call = with_indices(delta_call(device, pool=4, layout=layout), slots=slots).with_options(pad_slot=pad_slot)
    call.tensors["v"][1:] = math.nan
    before = call.tensors["state"]
    steps = before.new_ones(3, 2, *before.shape[1:])
    results = call.with_tensors(step_states=steps, out=torch.full_like(call.tensors["v"], math.nan)).run()
    assert_accurate(call, results)
    assert not results["output"][1:].any()
    assert (results["state"] != before).flatten(1).any(1).tolist() == [False, False, True, False]
    assert (steps[1:] == 1).all()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_packed_sequences(device, layout, state_dtype, index_dtype):
    """The second sequence is empty, the fourth is padding, and tokens 0, 10 and 11 are in none."""
    bounds, slots = [1, 4, 4, 5, 7, 10], [3, 0, 5, -1, 1]
    whole = delta_call(device, rows=(1,), tokens=12, pool=6, layout=layout, state_dtype=state_dtype)
    call = with_indices(whole, index_dtype, cu_seqlens=bounds, slots=slots)
    state = whole.tensors["state"].clone()
    steps = state.new_ones(5, 2, *state.shape[1:])
    results = call.with_tensors(step_states=steps, out=torch.full_like(call.tensors["v"], math.nan)).run()
    assert_accurate(call, results)

    output, expected_steps = torch.zeros_like(call.tensors["v"]), torch.ones_like(steps)
    for n, slot in enumerate(slots):
        tokens = slice(None), slice(bounds[n], bounds[n + 1])
        alone = with_indices(pick(whole, tokens), slots=[slot])
        output[tokens] = alone.with_tensors(state=state, step_states=expected_steps[n : n + 1]).forward()
    assert_same_bits(results | {"steps": steps}, {"output": output, "state": state, "steps": expected_steps})
    assert (steps[1] == 1).all()
    assert (steps[2, 1] == 1).all()


def test_no_sequences_give_zeros(device):
    call = with_indices(delta_call(device, rows=(1,)), cu_seqlens=[0])
    results = call.with_tensors(out=torch.ones_like(call.tensors["v"])).run()
    assert not results["output"].any()
    assert torch.equal(results["state"], call.tensors["state"])


def test_speculation_leaves_the_pool_alone(device, layout):
    call = delta_call(device, layout=layout)
    before = call.tensors["state"]
    steps, expected_steps = before.new_zeros(2, 3, 2, *before.shape[1:])
    drafted = call.with_tensors(step_states=steps).with_options(update_state=False).run()
    assert_same_bits(drafted, call.run() | {"state": before})
    call.with_tensors(step_states=expected_steps).run(call.reference)
    assert relative_error(steps, expected_steps.double()) < 1e-5


@pytest.mark.parametrize("awkward", [name for name in LAYOUTS if not name.startswith("stride 0")])
def test_outputs_may_have_any_layout(device, layout, state_dtype, awkward):
    call = delta_call(device, layout=layout, state_dtype=state_dtype)
    state = call.tensors["state"]
    plain = {"out": torch.zeros_like(call.tensors["v"]), "step_states": state.new_zeros(3, 2, *state.shape[1:])}
    strided = {name: LAYOUTS[awkward](tensor) for name, tensor in plain.items()}
    assert call.with_tensors(**strided, state=state.clone()).forward() is strided["out"]
    call.with_tensors(**plain).forward()
    assert_same_bits(strided, plain)


def test_inputs_split_from_one_tensor_and_a_pool_within_pages(device, layout):
    call = delta_call(device, layout=layout)
    a, b = torch.cat([call.tensors["a"], call.tensors["b"]], dim=-1).chunk(2, dim=-1)
    state = call.tensors["state"]
    pages = state.new_ones(3, state[0].numel() + 64)
    paged = pages[:, 32:-32].view(state.shape).copy_(state)
    output = call.with_tensors(a=a, b=b, state=paged).forward()
    assert_same_bits({"output": output, "state": paged}, call.run())
    assert (pages[:, :32] == 1).all()
    assert (pages[:, -32:] == 1).all()


@pytest.mark.huge
def test_slot_4096_of_the_usual_pool(gpu, layout):
    call = delta_call(gpu, rows=(1,), layout=layout, **USUAL)
    pool = torch.zeros(4097, 32, 128, 128, device=gpu)
    pool[4096] = call.tensors["state"][0]
    output = with_indices(call, slots=[4096]).with_tensors(state=pool).forward()
    assert_same_bits({"output": output, "state": pool[4096:]}, call.run())
    assert not pool[:4096].any()
