"""The adapters' backward, at sizes that its kernel cuts into several runs of columns, windows of ranks and splits."""

import pytest
import torch

from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import assert_same_bits
from harness.guards import run_on_poisoned_memory
from harness.ops import dense

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("gpu", ["hopper"], indirect=True)]


@pytest.mark.parametrize("rows", [1, 65, 4100])
@pytest.mark.parametrize("ranks", [(16, 16, 16), (5, 3, 64), (0, 40, 1), (64, 64, 64)], ids=str)
def test_layers_that_share_an_input(gpu, rows, ranks):
    ranks = {name: rank for name, rank in zip("qkv", ranks, strict=True) if rank}
    sizes = {"rows": (rows,), "depth": 584, "heads": 17, "kv_heads": 3, "head_dim": 64}
    call = dense.attention_call(gpu, ranks=ranks, dtypes={"lora": torch.float32}, **sizes)
    results = run_on_poisoned_memory(call)
    assert_accurate_among_neighbours(call, results, each_element=True)
    assert_same_bits(call.run(), results)


@pytest.mark.parametrize("width", [8, 136, 520, 70_000])
def test_any_width(gpu, width):
    call = dense.linear_call(gpu, rows=(300,), depth=72, width=width, rank=24)
    assert_accurate_among_neighbours(call, run_on_poisoned_memory(call), each_element=True)
