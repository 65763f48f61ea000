"""Kernels that overlap their own work, or their neighbours', give the same bits every time on a busy GPU."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from harness.calls import Call, changed, with_options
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

pytestmark = pytest.mark.unsanitized

RUNS_IN_A_GRAPH = 10

# The products are deep enough for their stages to wrap round, and have more jobs than the GPU has workers.
_HEAD = {"rows": (300,), "width": 392, "vocab": 12_001}
MAKERS = {
    "head": partial(head.head_stats_call, **_HEAD),
    "head with kept logits": with_options(partial(head.head_loss_call, **_HEAD), recompute=False),
    "head with kept exponentials": partial(head.head_loss_call, **_HEAD, bias=False, deviation=12.0),
    "head in chunks": changed(partial(head.head_loss_call, **_HEAD, bias=False), head.in_chunks, budget=2**22),
    "head with few tokens": changed(partial(head.head_call, **_HEAD | {"rows": (60,)}), replace, differentiable=()),
    "head with parted chains": with_options(
        partial(head.head_call, rows=(200,), width=8, vocab=53_700), recompute=False
    ),
    "head in fp32": partial(head.head_call, dtype=torch.float32, **_HEAD),
    "head in TF32": changed(partial(head.head_loss_call, dtype=torch.float32, **_HEAD), head.in_tf32),
    "head in two slabs": partial(head.head_call, rows=(2100,), width=8, vocab=40_001, bias=False),
    "distillation": partial(distill.linear_distill_call, kind="jsd", teacher_width=328, bias=False, **_HEAD),
    "distillation, recomputed": with_options(
        partial(distill.linear_distill_call, rows=(300,), vocab=26_001), recompute=True
    ),
    "head with ids and top-k": partial(head_stats.lists_call, ids=40, top_k=8, **_HEAD),
    "head with a support": partial(head_stats.support_call, **_HEAD | {"vocab": 301}),
    "cross_entropy": partial(loss.cross_entropy_call, rows=(24,), vocab=100_003),
    "token_stats": partial(loss.stats_call, rows=(300,), vocab=4099),
    "distill_loss": partial(loss.distill_call, rows=(9,), vocab=151_937),
    "distill_loss near its teacher": partial(loss.near_call, rows=(9,), vocab=70_001),
    "jsd": partial(loss.distill_call, kind="jsd", rows=(9,), vocab=70_001),
    "grpo_loss": partial(loss.grpo_call, rows=(24,), vocab=32_001),
    "policy_loss": partial(policy.policy_call, dtype=torch.float32, length=300, level="sequence"),
    "add_rms_norm": partial(norm.norm_call, "add_rms_norm", rows=(900,), width=1032),
    "layer_norm in clusters": partial(norm.norm_call, "layer_norm", rows=(50,), width=20_008),
    "rms_norm with a gate": partial(norm.norm_call, "rms_norm", rows=(9000,), width=128, gated=True),
    "gated_activation": partial(pointwise.merged_call, rows=(100,), cols=1028),
    "add": partial(pointwise.writing_call, "add", ("a", "b", "out"), rows=(), cols=100_007),
    "rotary": partial(rotary.rotary_call, rows=(2, 50), heads=8),
    "moe_dispatch": partial(routing.dispatch_call, rows=(500,), width=264, experts=33),
    "moe_combine": partial(routing.combine_call, rows=(300,), width=264, experts=33),
    "grouped_linear": partial(experts.linear_call, rows=(1500,), depth=328, width=648, experts=24),
    "moe_mlp": partial(experts.mlp_call, rows=(400,), width=328, inner=328, experts=24),
    "moe_mlp with biases": partial(experts.biased_mlp_call, rows=(400,), width=328, inner=328, experts=24),
    "causal_conv1d": partial(linear_attention.conv_call, rows=(700,), channels=1032),
    "gdn_decode": partial(gated_delta.delta_call, rows=(2,), key_size=128, value_size=128),
    "gated_delta_rule": partial(gated_delta.slotted_call, rows=(24,), key_size=128, value_size=128),
    "block_topk": partial(topk.topk_call, width=4099),
    "block_topk_pages": partial(topk.pages_call, width=1037, k=40),
    "silu_mul_nvfp4": partial(nvfp4.split_call, cols=1040),
    "nvfp4_dequantize": partial(nvfp4.dequantize_call, cols=1040),
}
_LINEAR = changed(dense.full_linear_call, dense.with_constant_residual)
DENSE_MAKERS = {
    "linear": partial(_LINEAR, rows=(8195,), depth=392, width=1416),
    "linear with a tail": partial(_LINEAR, rows=(2051,), depth=4168, width=2048),
    "linear with few rows": partial(_LINEAR, rows=(65,), depth=1096, width=1032),
    "mlp": partial(dense.full_mlp_call, rows=(8195,), depth=392, inner=904),
    "attention_inputs": partial(dense.full_attention_call, rows=(8195,), depth=392, heads=7, kv_heads=4),
    "mlp in FP8": partial(fp8.mlp_call, rows=(8195,), depth=784, inner=912, ranks={"down": 16}),
    "bare mlp in FP8": partial(fp8.bare_mlp_call, rows=(8195,), depth=784, inner=912),
}
DELTA_MAKERS = {"gdn_chunked": partial(linear_attention.rule_call, rows=(700,), key_size=128, value_size=128)}


class Repeater:
    """A graph of runs of a call, on a side stream. The device notes any bit that differs from a first run's.

    Runs alternate between two sets of inputs, and results are wiped once compared. So a read that comes too early, or
    a write that is missing, doesn't find the right value left over.
    """

    def __init__(self, make, device):
        self._calls = [make(device, seed=seed) for seed in (0, 2)] * (RUNS_IN_A_GRAPH // 2)
        self._expected = self._words(self._run())
        self._differences = torch.zeros_like(self._expected)
        # PyTorch has only 32 streams. One that is also the rival's might never be found idle, hence the event.
        self._stream, self._graph, self.done = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.graph(self._graph, stream=self._stream):
            results = self._run()
            self._differences |= self._words(results).bitwise_xor_(self._expected)
            torch._foreach_zero_([result.view(torch.uint8) for result in results])

    def _run(self):
        return [result.reshape(-1) for call in self._calls for result in call.run().values()]

    @staticmethod
    def _words(results):
        return torch.cat([result.view(torch.uint8) for result in results])

    def replay(self):
        with torch.cuda.stream(self._stream):
            self._graph.replay()
            self.done.record()

    def has_changed(self):
        return bool(self._differences.any())


def find_changing(makers, device, repeats):
    """All run side by side, and one more stream keeps the tensor cores and the memory busy until the last is done."""
    repeaters = {name: Repeater(make, device) for name, make in makers.items()}
    matrix, rival = torch.randn(2048, 2048, dtype=torch.bfloat16, device=device), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(rival):
        for _ in range(math.ceil(repeats / RUNS_IN_A_GRAPH)):
            for repeater in repeaters.values():
                repeater.replay()
            while not all(repeater.done.query() for repeater in repeaters.values()):
                rival.synchronize()
                (matrix @ matrix).clone()
    torch.cuda.synchronize()
    return [name for name, repeater in repeaters.items() if repeater.has_changed()]


@pytest.mark.parametrize("makers", [MAKERS, DENSE_MAKERS, DELTA_MAKERS], ids=["first tier", "dense", "delta rule"])
def test_the_bits_never_change(gpu, request, makers):
    assert find_changing(makers, gpu, request.config.getoption("repeats")) == []


@pytest.mark.gpu
def test_one_wrong_bit_in_one_run_is_noticed():
    def flaky(device, seed):
        runs = torch.zeros((), dtype=torch.int32, device=device)
        return Call(lambda: (runs.add_(1) == 23).int(), None, {})

    makers = {"flaky": flaky, "steady": MAKERS["rotary"]}
    assert find_changing(makers, torch.device("cuda"), 100) == ["flaky"]
