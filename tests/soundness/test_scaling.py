"""At ten times the usual number of tokens, an op takes at most ten times the memory."""

import pytest

from harness.ops import OPS
from harness.tokens import peak_extra_bytes

pytestmark = pytest.mark.huge

_HEAD = {"width": 1024, "vocab": 32_000}
_EXPERTS = {"experts": 32, "width": 1024}
# For a few ops of each family, the usual number of tokens and the other sizes.
CASES = {
    "linear_token_stats": (8192, _HEAD),
    "linear_cross_entropy_kept": (2048, _HEAD),
    "cross_entropy": (4096, {"vocab": 8200}),
    "distill_forward_kl": (4096, {"vocab": 8200}),
    "policy_loss": (8, {"length": 1024}),
    "add_rms_norm": (8192, {"width": 2048}),
    "layer_norm": (8192, {"width": 2048}),
    "gated_activation": (8192, {"cols": 2048}),
    "rotary": (8192, {"heads": 16, "pairs": 64}),
    "moe_combine": (8192, _EXPERTS | {"k": 4}),
    "grouped_linear": (32_768, _EXPERTS | {"depth": 1024}),
    "moe_mlp": (8192, _EXPERTS | {"k": 4, "inner": 512}),
    "gdn_chunked": (2048, {"heads": 16, "value_heads": 32, "key_size": 128, "value_size": 128}),
    "causal_conv1d": (2048, {"channels": 8192}),
    "gdn_decode": (64, {"key_size": 128, "value_size": 128}),
    "block_topk_pages": (64, {"width": 4096}),
    "silu_mul_nvfp4": (256, {"cols": 12_288}),
}


@pytest.mark.parametrize("name", CASES)
def test_memory_grows_no_faster_than_the_tokens(gpu, name):
    (op,), (tokens, sizes) = (op for op in OPS if op.name == name), CASES[name]
    usual, tenfold = (peak_extra_bytes(op.make(gpu, rows=(rows,), **sizes).run) for rows in (tokens, 10 * tokens))
    assert 0 < usual < tenfold <= 10 * usual
