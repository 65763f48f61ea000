"""The ops that go through the shared hazards."""

from harness.ops import gated_delta, head, loss, nvfp4, pointwise, policy, rotary, topk

OPS = [*head.OPS, *loss.OPS, *policy.OPS, *pointwise.OPS, *rotary.OPS, *gated_delta.OPS, *topk.OPS, *nvfp4.OPS]
