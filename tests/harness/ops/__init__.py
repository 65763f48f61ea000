"""The ops that go through the shared hazards."""

from harness.ops import (
    dense,
    distill,
    experts,
    fp8,
    gated_delta,
    head,
    head_stats,
    linear_attention,
    loss,
    norm,
    nvfp4,
    pointwise,
    policy,
    rotary,
    routing,
    topk,
)

OPS = [
    *head.OPS,
    *head_stats.OPS,
    *distill.OPS,
    *loss.OPS,
    *policy.OPS,
    *norm.OPS,
    *pointwise.OPS,
    *rotary.OPS,
    *dense.OPS,
    *fp8.OPS,
    *routing.OPS,
    *experts.OPS,
    *linear_attention.OPS,
    *gated_delta.OPS,
    *topk.OPS,
    *nvfp4.OPS,
]
