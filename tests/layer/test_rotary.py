"""What `rotary` and `rotary_` compute."""

import importlib
import itertools

import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.layouts import LAYOUTS, contiguous_copy
from harness.normals import FLOATS
from harness.ops.rotary import rotary_call

pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 4, 1, 8, 5]), (True, [-2, 1, 6, 8, 5])])
def test_a_quarter_turn_and_a_doubling(device, interleaved, expected):
    x = torch.tensor([[[1.0, 2, 3, 4, 5]]], device=device)
    cos, sin = torch.tensor([[[0.0, 2]], [[1, 0]]], device=device)
    assert arcweld.rotary(x, cos, sin, interleaved=interleaved).flatten().tolist() == expected


@pairings
@pytest.mark.parametrize(("pairs", "rest"), [(64, 0), (8, 24), (10, 60), (3, 1), (0, 8)])
def test_every_table_dtype_and_vector_size(device, dtype, interleaved, pairs, rest):
    for table_dtype, table_rows in itertools.product(FLOATS, (None, 11)):
        sizes = {"heads": 5, "pairs": pairs, "rest": rest, "table_rows": table_rows}
        call = rotary_call(device, dtype, table_dtype=table_dtype, interleaved=interleaved, **sizes)
        results = call.run()
        assert_accurate(call, results)
        assert_same_bits({name: result.cpu() for name, result in results.items()}, call.map(torch.Tensor.cpu).run())

        transposed = {name: LAYOUTS["transposed"](call.tensors[name]) for name in ("cos", "sin")}
        in_place = arcweld.rotary_(**call.tensors | transposed, **call.options)
        assert torch.equal(in_place, results["output"])


def test_each_sequence_has_its_own_positions_and_the_rest_passes_through(device):
    x = torch.randn(2, 2, 4, 128, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    angles = torch.arange(8.0)[:, None] * 10_000 ** -(torch.arange(16) / 16)
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    positions = torch.tensor([[0, 1], [5, 6]], device=device)
    y = arcweld.rotary(x, cos, sin, positions=positions)
    assert torch.equal(y[0], arcweld.rotary(x[0], cos[:2], sin[:2]))
    assert torch.equal(y[1], arcweld.rotary(x[1], cos[5:7], sin[5:7]))
    assert torch.equal(y, arcweld.rotary(x, cos[positions], sin[positions]))
    assert torch.equal(y, arcweld.rotary(x, cos, sin, positions=positions.int()))
    assert torch.equal(y[..., 32:], x[..., 32:])


@pytest.mark.parametrize("table_rows", [None, 7])
def test_one_sequence_of_angles_serves_the_batch(device, table_rows):
    call = rotary_call(device, table_rows=table_rows)
    names = ("cos", "sin") if table_rows is None else ("positions",)

    def run(select):
        return call.with_tensors(**{name: select(call.tensors[name]) for name in names}).run()

    expected = run(lambda tensor: tensor[[0, 0]])
    assert_same_bits(run(lambda tensor: tensor[0]), expected)
    assert_same_bits(run(lambda tensor: tensor[:1]), expected)


@pairings
def test_views_of_heads_first_and_of_packed_qkv(device, dtype, interleaved):
    call = rotary_call(device, dtype, rows=(2, 37), heads=12, pairs=32, rest=0, interleaved=interleaved)
    qkv, cos, sin = call.tensors.values()
    expected = call.forward()
    heads_first = contiguous_copy(qkv.transpose(1, 2)).transpose(1, 2)
    assert torch.equal(arcweld.rotary(heads_first, cos, sin, **call.options), expected)
    assert arcweld.rotary_(heads_first, cos, sin, **call.options) is heads_first
    assert torch.equal(heads_first, expected)

    packed = qkv.clone()
    arcweld.rotary_(packed[:, :, 8:10], cos, sin, **call.options)
    assert torch.equal(packed, torch.cat([qkv[:, :, :8], expected[:, :, 8:10], qkv[:, :, 10:]], dim=2))


@pytest.mark.parametrize(
    ("model", "rest", "interleaved"),
    [("llama", 0, False), ("gpt_neox", 32, False), ("glm", 32, True), ("cohere", 0, True)],
)
def test_agrees_with_transformers(device, model, rest, interleaved):
    pytest.importorskip("transformers")
    theirs = importlib.import_module(f"transformers.models.{model}.modeling_{model}").apply_rotary_pos_emb

    def widen(table):
        return table.repeat_interleave(2, dim=-1) if model == "cohere" else torch.cat([table, table], dim=-1)

    def through_transformers(x, cos, sin, interleaved):
        return theirs(x.transpose(1, 2), x.transpose(1, 2), widen(cos), widen(sin))[0].transpose(1, 2)

    call = rotary_call(device, torch.float32, rest=rest, interleaved=interleaved)
    torch.testing.assert_close(call.run(), call.run(through_transformers))


@pytest.mark.parametrize("pairs", [16, 3, 0])
def test_a_bad_position_spoils_its_token_alone(gpu, pairs):
    call = rotary_call(gpu, table_rows=7, pairs=pairs)
    expected = call.run()
    for token, position in {(0, 1): -1, (1, 0): 7, (1, 4): 2**32}.items():
        call.tensors["positions"][token] = position
        expected["output"][token], expected["x"][token] = torch.nan, 0
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(call.run(), expected, **exactly)
    torch.testing.assert_close(arcweld.rotary_(**call.tensors), expected["output"], **exactly)


@pytest.mark.huge
def test_more_tokens_than_one_launch_takes(gpu):
    call = rotary_call(gpu, rows=(3, 2**27 - 1), heads=1, pairs=1, rest=0, table_rows=7)
    x, cos, sin, positions = call.tensors.values()
    for sequence, together in enumerate(call.forward()):
        assert torch.equal(together, arcweld.rotary(x[sequence], cos, sin, positions=positions[sequence]))
