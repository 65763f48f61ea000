from dataclasses import replace

import torch

import arcweld
from harness.calls import Call, Op


def by_sequence(function):
    """The harness wants the batch as the first dimension of arguments and results."""

    def select(score, **arguments):
        return function(score.transpose(0, 1), **arguments).transpose(0, 1)

    return select


def pages_by_sequence(function):
    def select(score, **arguments):
        page_table, lengths = function(score.transpose(0, 1), **arguments)
        return {"page_table": page_table.unflatten(0, score.shape[:2]), "lengths": lengths.view(score.shape[:2])}

    return select


def topk_call(device, dtype=torch.bfloat16, *, rows=(11,), heads=2, width=300, k=16, block_size=8, seed=0):
    """The last sequence fills its row. The others have every length from none to more than that."""
    generator = torch.Generator(device).manual_seed(seed)
    score = torch.randn(*rows, heads, width, generator=generator, device=device, dtype=dtype).mul_(5)
    share = 1.2 * torch.rand(rows, generator=generator, device=device) ** 3
    share[-1:] = 1
    tensors = {"score": score, "seq_lens": (share * width * block_size).int()}
    functions = map(by_sequence, (arcweld.block_topk, arcweld.reference.block_topk))
    return Call(*functions, tensors, options={"block_size": block_size, "k": k})


def pages_call(device, dtype=torch.bfloat16, *, rows=(11,), pages_per_block=4, requests=5, seed=0, **sizes):
    """`req_to_token` ends within the last block."""
    page_size = 2
    call = topk_call(device, dtype, rows=rows, block_size=pages_per_block * page_size, seed=seed, **sizes)
    positions = max(call.tensors["score"].shape[-1] * call.options["block_size"] - 3, 1)
    random = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    call = call.with_options(page_size=page_size).with_tensors(
        req_to_token=torch.randint(1 << 20, (requests, positions), dtype=torch.int32, **random),
        slot_ids=torch.randint(requests, rows, **random),
    )
    function, reference = map(pages_by_sequence, (arcweld.block_topk_pages, arcweld.reference.block_topk_pages))
    return replace(call, function=function, reference=reference)


HUGE = {"rows": (2**14 + 1,), "width": 2**16}

OPS = [
    Op(
        "block_topk",
        topk_call,
        row_arguments=("score", "seq_lens"),
        tile_edges={"width": (1, 16, 32, 64, 256, 1024, 2048, 4096, 8192), "k": (2, 32, 256, 300)},
        huge=HUGE,
    ),
    Op(
        "block_topk_pages",
        pages_call,
        row_arguments=("score", "seq_lens", "slot_ids"),
        tile_edges={"width": (1, 16, 32, 256), "k": (2, 32, 64), "pages_per_block": (2, 16, 128)},
        huge=HUGE,
    ),
]
