"""What `block_topk` and `block_topk_pages` refuse, where they write, and how they sit in PyTorch."""

import re

import pytest
import torch

import arcweld
from harness.layouts import LAYOUTS
from harness.ops.topk import pages_call

UNWRITTEN = 12345
OUTPUT_SHAPES = {
    "block_topk": {"out": (2, 11, 16)},
    "block_topk_pages": {"page_table": (22, 64), "lengths": (22,)},
}
OPS = list(OUTPUT_SHAPES)

BAD_INPUTS = [
    ("score", lambda t: t[0], ValueError, "score must have shape [heads, B, S], but has shape [11, 300]"),
    ("score", lambda t: t[0, 0, 0], ValueError, "score must have shape [heads, B, S], but has shape []"),
    ("score", lambda t: t.int(), TypeError, "score must be bfloat16 or float16 or float32, but is int32"),
    ("score", lambda t: t.double(), TypeError, "score must be bfloat16, float16 or float32"),
    ("score", lambda t: t.tolist(), TypeError, "score must be a tensor, but is list"),
    ("score", lambda t: t[..., :1].expand(-1, -1, 2**24 + 1), ValueError, "score's width S must be at most 16777216"),
    ("seq_lens", lambda t: t[1:], ValueError, "seq_lens must have shape [B] with B = 11 as in score, but has shape"),
    ("seq_lens", lambda t: t.float(), TypeError, "seq_lens must be int32 or int64, but is float32"),
    ("seq_lens", lambda t: t.tolist(), TypeError, "seq_lens must be a tensor, but is list"),
    ("block_size", lambda _: 0, ValueError, "block_size must be at least 1, but is 0"),
    ("block_size", lambda _: 2**40, ValueError, "block_size must be at most 1073741824, but is 1099511627776"),
    ("block_size", lambda _: 2**22, ValueError, "S * block_size must be at most 1073741824, but is 1258291200"),
    ("block_size", lambda _: 8.0, TypeError, "block_size must be an integer, but is float"),
    ("k", lambda _: -1, ValueError, "k must be at least 1, but is -1"),
    ("k", lambda _: 8193, ValueError, "k must be at most 8192, but is 8193"),
    ("k", lambda _: 2**40, ValueError, "k must be at most 8192, but is 1099511627776"),
    ("k", lambda _: None, TypeError, "k must be an integer, but is NoneType"),
]
BAD_CACHES = [
    ("req_to_token", lambda t: t.long(), TypeError, "req_to_token must be int32, but is int64"),
    ("req_to_token", lambda t: t[0], ValueError, "req_to_token must have shape [requests, M], but has shape [2397]"),
    ("req_to_token", lambda t: t[:, :0], ValueError, "req_to_token's width M must be at least 1, but is 0"),
    ("slot_ids", lambda t: t[1:], ValueError, "slot_ids must have shape [B] with B = 11 as in score, but has shape"),
    ("slot_ids", lambda t: t.float(), TypeError, "slot_ids must be int32 or int64, but is float32"),
    ("page_size", lambda _: 0, ValueError, "page_size must be at least 1, but is 0"),
    ("page_size", lambda _: 3, ValueError, "page_size must divide block_size (8), but is 3"),
    ("page_size", lambda _: 16, ValueError, "page_size must divide block_size (8), but is 16"),
]
BAD_OUTPUTS = [
    (lambda t: t[..., 1:], ValueError, "must have shape ["),
    (lambda t: t.long(), TypeError, "must be int32, but is int64"),
    (lambda t: t[:1].expand(t.shape), ValueError, "must not overlap itself"),
    (lambda t: t.tolist(), TypeError, "must be a tensor, but is list"),
]


def inputs_of(op, device):
    call = pages_call(device)
    inputs = call.tensors | call.options | {"score": call.tensors["score"].transpose(0, 1)}
    names = ["score", "seq_lens", "req_to_token", "slot_ids", "block_size", "k", "page_size"]
    return {name: inputs[name] for name in (names if op == "block_topk_pages" else names[:2] + names[4:6])}


def outputs_of(op, device):
    shapes = OUTPUT_SHAPES[op]
    return {name: torch.full(shape, UNWRITTEN, dtype=torch.int32, device=device) for name, shape in shapes.items()}


def results_of(op, arguments):
    results = getattr(arcweld, op)(**arguments)
    return results if isinstance(results, tuple) else (results,)


def assert_refused(op, inputs, outputs, error, message):
    with pytest.raises(error, match=re.escape(f"{op}: {message}")):
        results_of(op, inputs | outputs)
    assert all((torch.as_tensor(output) == UNWRITTEN).all() for output in outputs.values())


@pytest.mark.parametrize(
    ("op", "name", "spoil", "error", "message"),
    [(op, *bad) for op in OPS for bad in BAD_INPUTS] + [("block_topk_pages", *bad) for bad in BAD_CACHES],
)
def test_a_bad_input_is_named(device, op, name, spoil, error, message):
    inputs = inputs_of(op, device)
    inputs[name] = spoil(inputs[name])
    assert_refused(op, inputs, {}, error, message)
    assert_refused(op, inputs, outputs_of(op, device), error, message)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in OUTPUT_SHAPES[op]])
def test_a_bad_output_is_named(device, op, name):
    inputs, outputs = inputs_of(op, device), outputs_of(op, device)
    for spoil, error, message in BAD_OUTPUTS:
        assert_refused(op, inputs, outputs | {name: spoil(outputs[name])}, error, f"{name} {message}")


def test_too_many_pages_are_refused(device):
    inputs = inputs_of("block_topk_pages", device) | {"block_size": 2**20, "k": 2048, "page_size": 1}
    assert_refused("block_topk_pages", inputs, {}, ValueError, "k * block_size / page_size must be at most 1073741824")


@pytest.mark.parametrize("op", OPS)
def test_a_tensor_on_another_device_is_named(gpu, op):
    inputs = inputs_of(op, gpu)
    inputs["seq_lens"] = inputs["seq_lens"].cpu()
    assert_refused(op, inputs, outputs_of(op, gpu), ValueError, "seq_lens must be on cuda:0 like score, but is on cpu")


BAD_INDICES = [
    *((op, "seq_lens", -1, "seq_lens must not be negative, but is -1 for sequence 3") for op in OPS),
    *(
        ("block_topk_pages", "slot_ids", slot, f"slot_ids must be in [0, 5), but is {slot} for sequence 3")
        for slot in (-1, 5, 2**32 + 1)
    ),
]


@pytest.mark.parametrize(("op", "name", "value", "message"), BAD_INDICES)
def test_a_bad_index_raises_when_checked_and_always_on_the_cpu(device, op, name, value, message):
    inputs = inputs_of(op, device)
    with arcweld.checked():
        results_of(op, inputs)
        inputs[name][3] = value
        assert_refused(op, inputs, outputs_of(op, device), IndexError, message)
    if device.type == "cpu":
        assert_refused(op, inputs, outputs_of(op, device), IndexError, message)


@pytest.mark.parametrize(("op", "name", "value"), [bad[:3] for bad in BAD_INDICES])
def test_a_bad_index_on_a_gpu_marks_only_its_rows(gpu, op, name, value):
    inputs = inputs_of(op, gpu)
    expected = results_of(op, inputs)
    for result in expected:
        (result[:, 3] if op == "block_topk" else result[6:8]).fill_(-1)
    inputs[name][3] = value
    torch.testing.assert_close(results_of(op, inputs | outputs_of(op, gpu)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if not name.startswith("stride 0")])
def test_outputs_are_written_in_place_in_any_layout(device, op, layout):
    inputs = inputs_of(op, device)
    outputs = {name: LAYOUTS[layout](output) for name, output in outputs_of(op, device).items()}
    versions = [output._version for output in outputs.values()]
    results = results_of(op, inputs | outputs)
    for result, output, version, expected in zip(
        results, outputs.values(), versions, results_of(op, inputs), strict=True
    ):
        assert result is output
        assert output._version == version + 1
        assert torch.equal(output, expected)
        memory = output.new_empty(0).set_(output.untyped_storage())
        assert (memory != 2**30).sum() == output.numel()


@pytest.mark.parametrize("op", OPS)
def test_scores_that_need_gradients_give_plain_integers(device, op):
    inputs = inputs_of(op, device)
    expected = results_of(op, inputs)
    inputs["score"].requires_grad_()
    torch.testing.assert_close(results_of(op, inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_meta_tensors_give_shapes(op):
    inputs = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in inputs_of(op, "cpu").items()}
    assert [result.shape for result in results_of(op, inputs)] == list(OUTPUT_SHAPES[op].values())
