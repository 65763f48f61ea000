"""The head's further statistics: listed ids, a sampler's support, the likeliest tokens, and DPO's metrics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._chunks import chunked_if_float64
from arcweld.bench._peers import gpu_peer, pytorch_peers
from arcweld.bench._suite import autograd_backward
from arcweld.bench._suites import head

IDS = 64
TOP_K = 32
MOST_SUPPORT = 512
TRL_CHUNK = 32768  # Its default
_TRL_OUTPUTS = {"entropy": "entropy", "collision": "log_sum_sq_probs", "mean_logit": "mean_logits"}
_FLAGS = ("entropy", "mean_logit", "collision")


def _zipf(shape: Sequence[int], vocab: int, device: torch.device) -> Tensor:
    """Token i comes with a probability near 1 / i, so that a few are in many rows, as in text."""
    return (vocab ** torch.rand(*shape, device=device, dtype=torch.float64)).long() - 1


def _distinct(ids: Tensor, vocab: int) -> Tensor:
    """In order. Each repeat moves up to the next free id."""
    steps = torch.arange(ids.shape[-1], device=ids.device)
    return (ids.sort(-1).values - steps).cummax(-1).values.clamp(max=vocab - len(steps)) + steps


def ids_case(tokens: int, width: int, vocab: int, **placement: Any) -> Case:
    case = head.make_case(tokens, width, vocab, **placement)
    ids = _distinct(_zipf((tokens, IDS), vocab, placement["device"]), vocab)
    upstream = [torch.randn(shape, device=ids.device) for shape in (tokens, ids.shape)]
    return replace(
        case, inputs={**case.inputs, "ids": ids}, upstream=upstream, max_abs_error={"logp": 2e-4, "ids_logp": 2e-4}
    )


def support_case(tokens: int, width: int, vocab: int, *, entropy: bool = False, **placement: Any) -> Case:
    """Half of the supports have one id, one in 256 has 512, and the mean is 8."""
    case, device = head.make_case(tokens, width, vocab, **placement), placement["device"]
    sizes = torch.randint(2, 21, (tokens, 1), device=device)
    most = min(MOST_SUPPORT, vocab)
    sizes[1::2], sizes[::256] = 1, most
    sizes = sizes[torch.randperm(tokens, device=device)]
    is_padding = torch.arange(most, device=device) >= sizes
    support = _distinct(_zipf(is_padding.shape, vocab, device).masked_fill(is_padding, vocab), vocab).masked_fill(
        is_padding, -1
    )

    hidden, weight = case.inputs["hidden"], case.inputs["weight"]
    rows = vocab if entropy else len(support.unique())
    read = hidden.nbytes + rows * weight[0].nbytes + support.nbytes
    sparse, dense = 2 * int(sizes.sum()) * width, 2 * tokens * width * vocab if entropy else 0
    assert isinstance(case.upstream, Tensor)
    return replace(
        case,
        inputs={**case.inputs, "target": support[:, 0].contiguous(), "support": support},
        upstream=[case.upstream, None] if entropy else case.upstream,
        forward=Work(read=read, flops=sparse + dense),
        forward_backward=Work(read=read, written=hidden.nbytes + weight.nbytes, flops=3 * sparse + dense),
    )


def top_k_case(*shape: Any, **placement: Any) -> Case:
    return replace(head.forward_case(*shape, **placement), max_abs_error={"logp": 2e-4, "top_logp": 2e-4})


def metrics_case(*shape: Any, **placement: Any) -> Case:
    return replace(head.forward_case(*shape, **placement), max_abs_error=dict.fromkeys(("logp", *_FLAGS), 2e-4))


def statistics(function: Callable[..., arcweld.TokenStats], names: Sequence[str], **inputs: Any) -> tuple[Tensor, ...]:
    """The entropy gets no gradient."""
    stats = function(**inputs, **{flag: flag in names for flag in _FLAGS}, top_k=TOP_K if "top_logp" in names else 0)
    return tuple(getattr(stats, name).detach() if name == "entropy" else getattr(stats, name) for name in names)


def chunked_reference(names: Sequence[str], weight: Tensor, **by_row: Tensor) -> tuple[Tensor, ...]:
    def side_by_side(**rows: Tensor) -> Tensor:
        return torch.column_stack(statistics(reference.linear_token_stats, names, weight=weight, **rows))

    widths = [{"ids_logp": IDS, "top_logp": TOP_K}.get(name, 1) for name in names]
    columns = chunked_if_float64(side_by_side, len(weight), **by_row).split(widths, -1)
    return tuple(column.squeeze(-1) for column in columns)


def eager(
    names: Sequence[str],
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ids: Tensor | None = None,
    support: Tensor | None = None,
) -> tuple[Tensor, ...]:
    z = functional.linear(hidden, weight).float()

    def pick(index: Tensor) -> Tensor:
        return z.gather(-1, index)

    normalized = z if support is None else pick(support.clamp(min=0)).masked_fill(support < 0, -torch.inf)
    lse = normalized.logsumexp(-1, keepdim=True)
    results = {"logp": (pick(target[:, None]) - lse)[:, 0]}
    if ids is not None:
        results["ids_logp"] = pick(ids) - lse
    if "top_logp" in names:
        results["top_logp"] = z.topk(TOP_K).values - lse
    if "entropy" in names:
        log_p = z.detach().log_softmax(-1)
        results["entropy"] = -(log_p.exp() * log_p).sum(-1)
    if "collision" in names:
        results |= {"mean_logit": z.mean(-1), "collision": (2 * z).logsumexp(-1) - 2 * lse[:, 0]}
    return tuple(results[name] for name in names)


def trl(
    names: Sequence[str],
    chunk: int | None,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ids: Tensor | None = None,
    support: Tensor | None = None,
) -> tuple[Tensor, ...]:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    outputs = tuple(_TRL_OUTPUTS[name] for name in names if name in _TRL_OUTPUTS)
    chunk = chunk or len(weight)
    results = ChunkedLogProbFunction.apply(hidden, weight, None, target, 1.0, chunk, None, 1.0, outputs, support, ids)
    by_name = dict(zip(("logp", "entropy", "collision", "mean_logit", "is_top1", "ids_logp"), results, strict=True))
    return tuple(by_name[name] for name in names)


def _suite(name: str, case: Callable[..., Case], names: Sequence[str], floor: Variant, **options: Any) -> Suite:
    variants = [
        Variant("arcweld", partial(statistics, arcweld.linear_token_stats, names)),
        *pytorch_peers(partial(eager, names)),
    ]
    if "top_logp" not in names:
        variants += [
            gpu_peer(label, partial(trl, names, chunk), requires="trl.kernels.chunked_logprob")
            for label, chunk in (("trl", TRL_CHUNK), ("trl-tuned", None))
        ]
    return Suite(
        name,
        dims=["N", "H", "V"],
        shapes=[(4096, 2048, 151936), (8192, 4096, 151936)],
        cpu_shapes=[(256, 256, 8192)],
        case=case,
        reference=partial(chunked_reference, names),
        outputs=names,
        floor=floor,
        variants=variants,
        **options,
    )


def _without_lists(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ids=None, support=None, **inputs: function(**inputs)


_BARE_PRODUCT = Variant(
    "one bare product (G)", _without_lists(head.bare_product), prepare=_without_lists(head.pad_vocabulary)
)
_WITHOUT_IDS = Variant(
    "arcweld without ids",
    _without_lists(partial(statistics, arcweld.linear_token_stats, ["logp"])),
    backward=lambda outputs, upstream, **arguments: autograd_backward(outputs, upstream[:1], **arguments),
)

head_ids = _suite("head_ids", ids_case, ["logp", "ids_logp"], _WITHOUT_IDS, floor_runs_backward=True)
head_support = _suite("head_support", support_case, ["logp"], _BARE_PRODUCT)
head_support_entropy = _suite(
    "head_support_entropy", partial(support_case, entropy=True), ["logp", "entropy"], _BARE_PRODUCT
)
head_top_k = _suite("head_top_k", top_k_case, ["logp", "top_logp"], _BARE_PRODUCT)
head_metrics = _suite("head_metrics", metrics_case, ["logp", *_FLAGS], _BARE_PRODUCT)
