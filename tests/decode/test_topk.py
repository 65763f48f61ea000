"""What `block_topk` and `block_topk_pages` select."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from arcweld import reference
from arcweld.compat.sglang import minimax_decode_topk, minimax_decode_topk_page_table

# Each side of every point at which a GPU changes its method.
COUNTS = (0, 1, 15, 16, 17, 31, 32, 33, 47, 255, 256, 257, 700, 1024, 1025, 4096, 4097, 9000)
SPECIAL_SCORES = (math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0, 1e29, -3.4e38)


def select(scores, k, device):
    score = torch.as_tensor(scores, dtype=torch.float32, device=device)[None, None]
    return arcweld.block_topk(score, torch.tensor([len(scores)], device=device), 1, k)[0, 0].tolist()


def select_by_definition(scores, k):
    ranked = sorted(range(len(scores)), key=lambda i: (math.inf if math.isnan(scores[i]) else -scores[i], i))
    return sorted(ranked[:k]) + [-1] * (k - len(scores))


def assert_exact(score, counts, k, device):
    """Each head of `score` is tried at each count. The columns past it hold a score that would win."""
    counts = torch.tensor(counts)
    score = score[:, None].masked_fill(torch.arange(score.shape[-1]) >= counts[:, None], math.inf).to(device)
    arguments = (score, counts.to(device), 1, k)
    assert torch.equal(arcweld.block_topk(*arguments), reference.block_topk(*arguments))


def awkward_scores(width):
    generator = torch.Generator().manual_seed(0)
    normal, ids = torch.randn(width, generator=generator), torch.arange(width)
    special = torch.tensor(SPECIAL_SCORES)[torch.randint(len(SPECIAL_SCORES), (width,), generator=generator)]
    rows = [normal, -normal.abs(), normal.round(), normal.bfloat16(), ids, -ids, ids // 7, special]
    rows += [1 + normal.argsort() * 2.0**-23, normal * 1e-42, normal * 0, special.where(special < math.inf, math.nan)]
    rows += [torch.full((width,), value) for value in (1.0, math.inf, -math.inf, math.nan)]
    rows += [normal.where(normal > 3, value) for value in (0.0, -math.inf, math.nan)]
    # High scores in step with the threads leave many blocks to rank, or too many.
    for period in (2, 4, 32, 256):
        rows += [normal + 100 * (ids % period == 0), ids % period == 1]
    rows += [normal + 100 * ((ids + ids // 32 % 8) % 32 < groups) for groups in (1, 8, 15)]
    return torch.stack([row.float() for row in rows])


def test_neighbouring_floats_are_told_apart(device):
    assert select(1 + torch.arange(16384) * 2.0**-23, 16, device) == list(range(16368, 16384))


def test_equal_scores_give_the_lowest_ids(device):
    assert select(torch.ones(16384), 16, device) == list(range(16))


def test_a_short_sequence_in_a_wide_row(device):
    score = torch.arange(8192.0, device=device)[None, None]
    ids = arcweld.block_topk(score, torch.tensor([300], device=device), 128, 16)
    assert ids.tolist() == [[[0, 1, 2] + [-1] * 13]]


def test_special_values(device):
    assert select([-0.0, 0.0, -0.0, 0.0, -1.0], 2, device) == [0, 1]
    assert select([math.nan, -math.inf, math.nan, -3e38], 3, device) == [0, 1, 3]
    assert select([-math.inf, math.nan, 3e38, math.inf], 1, device) == [3]


@pytest.mark.parametrize("k", [16, 33, *(pytest.param(k, marks=pytest.mark.unsanitized) for k in (1, 32, 600))])
def test_awkward_scores_at_every_length(device, k):
    assert_exact(awkward_scores(max(COUNTS)), COUNTS, k, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_awkward_scores_in_16_bits(device, dtype):
    assert_exact(awkward_scores(5000).to(dtype), (20, 200, 1000, 5000), 16, device)


@pytest.mark.unsanitized
@pytest.mark.parametrize("k", [16, 2048, 8192])
def test_long_rows(device, k):
    assert_exact(awkward_scores(70001), (65536, 70001), k, device)


@pytest.mark.unsanitized
def test_the_widest_row_keeps_its_ids_apart(device):
    scores = torch.zeros(2**24, device=device)
    scores[-100:] = 1
    assert select(scores, 16, device) == list(range(2**24 - 100, 2**24 - 84))


@st.composite
def score_rows(draw):
    """A few levels, each of them shared exactly or spread over its neighbouring floats."""
    levels = draw(st.lists(st.sampled_from(SPECIAL_SCORES) | st.floats(width=32), min_size=1, max_size=6))
    count = draw(st.sampled_from(COUNTS) | st.integers(0, 600))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    skewed = torch.rand(count, generator=generator) ** draw(st.sampled_from([1, 50]))
    bits = torch.tensor(levels).view(torch.int32)[(skewed * len(levels)).long()]
    noise = torch.randint(draw(st.sampled_from([1, 3, 256, 2**20])), (count,), generator=generator, dtype=torch.int32)
    return (bits ^ noise).view(torch.float32)


@given(scores=score_rows(), k=st.integers(1, 40) | st.integers(1, 700))
def test_selection_follows_its_definition(device, scores, k):
    expected = select_by_definition(scores.tolist(), k)
    assert select(scores, k, device) == expected
    assert reference.block_topk(scores[None, None], torch.tensor([len(scores)]), 1, k)[0, 0].tolist() == expected


@pytest.mark.parametrize("block_size", [1, 3, 128, 1000, 2**24])
def test_a_partial_block_is_live_and_a_length_past_the_row_is_cut(device, block_size):
    lengths = [0, 1, block_size, block_size + 1, 63 * block_size, 63 * block_size + 1, 2**32, 2**63 - 1]
    score = torch.arange(64.0, device=device).expand(1, len(lengths), -1)
    last_ids = arcweld.block_topk(score, torch.tensor(lengths, device=device), block_size, 1)
    assert last_ids.flatten().tolist() == [-1, 0, 0, 1, 62, 63, 63, 63]


def paged_example(device):
    """Two heads, and two sequences of 10 and 3 tokens, in blocks of 4 and pages of 2."""
    score = torch.tensor([[[5.0, 1, 9, 99], [1, 99, 99, 99]], [[1, 2, 0, 99], [7, 99, 99, 99]]], device=device)
    req_to_token = torch.tensor([[-3, 0, 6, 7, 0, 0, 0, 0, 0, 0], [20, 21, 40, 41, 8, 9, 2, 3, 30, 33]], device=device)
    return score, torch.tensor([10, 3], device=device), req_to_token.int(), torch.tensor([1, 0], device=device)


@pytest.mark.parametrize(
    "function", [arcweld.block_topk_pages, reference.block_topk_pages, minimax_decode_topk_page_table]
)
def test_pages_of_a_worked_example(device, function):
    page_table, lengths = function(*paged_example(device), 4, 2, 2)
    assert page_table.tolist() == [[20, 40, 30, 32], [21, 41, 9, 3], [-4, 6, 0, 0], [-3, 7, 0, 0]]
    assert lengths.tolist() == [6, 8, 3, 3]


@pytest.mark.parametrize(("block_size", "k", "page_size"), [(128, 16, 1), (128, 16, 128), (6, 600, 3), (2, 8192, 1)])
def test_pages_of_awkward_scores(device, block_size, k, page_size):
    counts = torch.tensor([0, 9, 30, 200, 1000, 9000], device=device)
    score = awkward_scores(9000)[::5, None].expand(-1, len(counts), -1).to(device)
    req_to_token = torch.arange(2 * 9000 * block_size, dtype=torch.int32, device=device).flip(0).view(2, -1)
    seq_lens, slot_ids = (counts * block_size - 1).clamp(min=0), (counts % 2).int()
    arguments = (score, seq_lens, req_to_token, slot_ids, block_size, k, page_size)
    torch.testing.assert_close(
        arcweld.block_topk_pages(*arguments), reference.block_topk_pages(*arguments), rtol=0, atol=0
    )


@pytest.mark.huge
def test_a_request_past_2_to_the_31_elements(gpu):
    score, seq_lens, req_to_token, slot_ids = paged_example(gpu)
    pool = torch.empty(2**11 + 2, 2**20, dtype=torch.int32, device=gpu)[:, :10]
    pool[-2:] = req_to_token
    far = arcweld.block_topk_pages(score, seq_lens, pool, slot_ids.int() + 2**11, 4, 2, 2)
    torch.testing.assert_close(far, reference.block_topk_pages(*paged_example(gpu), 4, 2, 2), rtol=0, atol=0)


def test_sglang_signatures(device):
    score, seq_lens, req_to_token, slot_ids = paged_example(device)
    out = torch.empty(2, 2, 2, dtype=torch.int32, device=device)
    assert minimax_decode_topk(score, seq_lens, 4, 2, out) is out
    assert out.tolist() == [[[0, 2], [0, -1]], [[0, 1], [0, -1]]]
    named = {"score": score, "seq_lens": seq_lens, "block_size": 4, "topk": 2}
    assert torch.equal(minimax_decode_topk(**named), out)
    assert torch.equal(minimax_decode_topk(**named, early_release=True), out)
    assert torch.equal(minimax_decode_topk(score, seq_lens, 4, 2, None, False), out)
    _, lengths = minimax_decode_topk_page_table(**named, req_to_token=req_to_token, slot_ids=slot_ids, page_size=2)
    assert lengths.tolist() == [6, 8, 3, 3]
