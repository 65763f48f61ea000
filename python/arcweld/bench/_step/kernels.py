"""Sorts a step's kernels into kinds, by their names."""

import re
from collections import Counter
from collections.abc import Iterable

from arcweld.bench._clock import KernelTime

# The first match counts. Inductor names a kernel after every op in it, so it has a kind of its own.
_PATTERNS = {
    "Inductor": r"^triton_(poi|red|per|for|tem(?!.*flex_attention))_",
    "linear attention": r"arcweld::(conv|delta|chunk|gdn)|delta_rule|chunk_(gdr|fwd|bwd|local)|kkt|wy_|_w_u_|l2norm"
    r"|causal_conv|conv_depthwise|^(void )?tilelang_",
    "attention": r"sdpa|flash|fmha|cudnn|flex_attention",
    "optimiser": r"multi_tensor_apply",
    "experts": r"moe|expert|grouped|GroupProblemShape|_proj_|token_gather|arcweld::gemm::[MK]GroupedGemm<",
    # Only the head uses `gemm::Gemm`.
    "head, loss": r"arcweld::(head|loss|softmax|gemm::Gemm<)|cross_entropy|SoftMax|nll_loss|element_mul",
    "products": r"nvjet|gemm|cublas|cutlass|ThinProducts|thin_products",
    "layer ops": r"arcweld|norm|rope|swiglu|geglu",
    "other": "",
}
KINDS = (
    "products",
    "attention",
    "linear attention",
    "head, loss",
    "experts",
    "layer ops",
    "Inductor",
    "optimiser",
    "other",
)


def kind_of(name: str) -> str:
    return next(kind for kind, pattern in _PATTERNS.items() if re.search(pattern, name))


def seconds_by_kind(kernels: Iterable[KernelTime]) -> dict[str, float]:
    """Where kernels overlap, as with dependent launch, the time goes to the one that started first."""
    totals: Counter[str] = Counter()
    busy_until = 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        totals[kind_of(kernel.name)] += max(kernel.end_ns - max(kernel.start_ns, busy_until), 0)
        busy_until = max(busy_until, kernel.end_ns)
    return {kind: totals[kind] / 1e9 for kind in KINDS if totals[kind]}
