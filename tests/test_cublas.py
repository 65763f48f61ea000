"""Products on PyTorch keep every term, at sizes where cuBLAS alone drops the last."""

import pytest
import torch

from arcweld import _cublas
from arcweld._dense.quantize import Fp8, multiply

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("shape", [(64, 784), (512, 896), (2048, 64)], ids=str)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, FP16)], ids=str)
def test_a_sum_keeps_its_last_term(gpu, shape, dtype, out_dtype):
    left, right = (torch.ones(16_385, size, device=gpu, dtype=dtype) for size in shape)
    left[:-1] = 0
    results = []
    for terms in (2305, 8193, 8195, 8648, 11_528, 16_385):
        a, b = left[-terms:].T, right[-terms:]
        results.append(_cublas.product(a, b, out_dtype))
        total = left.new_ones(shape)
        results.append(_cublas.multiply(a.contiguous(), b, total, total) - 1)
    assert torch.stack(results).unique().tolist() == [1]


def test_a_sum_in_fp8_keeps_its_last_term(gpu):
    ones = torch.ones(16, 128 * 128 + 16).to(torch.float8_e4m3fn).view(torch.uint8).to(gpu)
    left = Fp8(ones.clone(), torch.ones(16, device=gpu))
    left.values[:, :-1] = 0
    assert multiply(left, Fp8(ones, left.scales)).unique().tolist() == [1]


@pytest.mark.parametrize("addend", ["none", "a bias", "the result"])
def test_a_sum_in_two_parts_is_rounded_once(monkeypatch, addend):
    monkeypatch.setattr(_cublas, "endangered_terms", lambda left, _: left.shape[1] % 64)
    generator = torch.Generator().manual_seed(0)
    shapes = (8, 195), (195, 24), (8, 24)
    left, right, out = (torch.randint(-9, 10, shape, generator=generator).to(BF16) for shape in shapes)
    added = {"none": None, "a bias": right[0], "the result": out}[addend]
    expected = left.double() @ right.double() + (0 if added is None else added)
    with torch.autocast("cpu"):
        assert torch.equal(_cublas.multiply(left, right, out, added), expected.to(BF16))
