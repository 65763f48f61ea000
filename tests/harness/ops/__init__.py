"""The ops that go through the shared hazards."""

from harness.ops import gated_delta, head, loss, nvfp4, policy, rotary, topk

OPS = [*head.OPS, *loss.OPS, *policy.OPS, *rotary.OPS, *gated_delta.OPS, *topk.OPS, *nvfp4.OPS]
