"""The dense layers. A layer's tensors are `<layer>_weight`, `_bias`, `_a` and `_b`, and in `linear` have no prefix."""

from dataclasses import replace
from functools import partial

import torch

import arcweld
from arcweld import Linear, Lora, Norm
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import Call, Op, changed

MLP_LAYERS, ATTENTION_LAYERS, ATTENTION_NORMS = ("gate", "up", "down"), ("q", "k", "v"), ("norm", "q_norm", "k_norm")
# All unlike, and each eps large enough to show in 16 bits, so that one taken for another fails a test.
_SCALES = {"": 1.5, "gate_": 0.7, "up_": 1.25, "down_": 0.5, "q_": 0.7, "k_": 1.25, "v_": 0.5}
_EPSILONS = {"norm": 0.05, "q_norm": 0.2, "k_norm": 0.5}


def _lora(tensors, prefix):
    return Lora(tensors[prefix + "a"], tensors[prefix + "b"], _SCALES[prefix]) if prefix + "a" in tensors else None


def _layer(tensors, name):
    weight, bias, lora = tensors.get(name + "_weight"), tensors.get(name + "_bias"), _lora(tensors, name + "_")
    return weight if bias is None and lora is None else Linear(weight, bias, lora)


def _norms(tensors, names, zero_centered):
    return {name: Norm(tensors.get(name), _EPSILONS[name], name in zero_centered) for name in names}


def _linear(library, x, weight, bias=None, residual=None, **tensors):
    return library.linear(x, weight, bias, lora=_lora(tensors, ""), residual=residual)


def _mlp(library, x, residual=None, *, kind, norms, zero_centered, adds_x, **tensors):
    layers = [_layer(tensors, name) for name in MLP_LAYERS]
    residual = x if adds_x else residual
    return library.mlp(x, *layers, kind=kind, residual=residual, **_norms(tensors, norms, zero_centered))


def _attention(
    library, x, cos, sin, positions=None, *, head_dim, norms, zero_centered, interleaved, returns_x, **tensors
):
    layers = [_layer(tensors, name) for name in ATTENTION_LAYERS]
    options = {"head_dim": head_dim, "positions": positions, "interleaved": interleaved, "return_residual": returns_x}
    outputs = library.attention_inputs(x, *layers, cos, sin, **options, **_norms(tensors, norms, zero_centered))
    return dict(zip(("q", "k", "v", "stream")[: 3 + returns_x], outputs, strict=True))


class _Draw:
    """Tensors such that every term of a result, an adapter's too, is of about unit size."""

    def __init__(self, device, dtype, seed, dtypes):
        self.generator, self._dtype, self._dtypes = torch.Generator(device).manual_seed(seed), dtype, dtypes or {}

    def normal(self, *shape, role=None):
        dtype = self._dtypes.get(role, self._dtype)
        return torch.randn(shape, generator=self.generator, device=self.generator.device, dtype=dtype)

    def input(self, rows, depth):
        """Rows with scales of their own."""
        return self.normal(*rows, depth).mul_(self.normal(*rows, 1).abs_().add_(0.5))

    def matrix(self, width, depth, role=None):
        return self.normal(width, depth, role=role).div_(max(depth, 1) ** 0.5)

    def layer(self, prefix, width, depth, has_bias, rank):
        tensors = {"weight": self.matrix(width, depth)} | ({"bias": self.normal(width)} if has_bias else {})
        if rank:
            tensors |= {"a": self.matrix(rank, depth, "lora"), "b": self.matrix(width, rank, "lora")}
        return {prefix + name: tensor for name, tensor in tensors.items()}

    def layers(self, shapes, biases, ranks):
        layers = (self.layer(f"{name}_", *shape, name in biases, ranks.get(name)) for name, shape in shapes.items())
        return {name: tensor for layer in layers for name, tensor in layer.items()}

    def norms(self, widths, names):
        return {name: self.normal(widths[name], role="norm").mul_(0.3).add_(1) for name in names}


def _call(function, floats, upstream, options=None, **others):
    functions = partial(function, arcweld), partial(function, arcweld.reference)
    return Call(*functions, floats | others, tuple(floats), upstream, options or {})


def linear_call(
    device,
    dtype=torch.bfloat16,
    *,
    rows=(3, 25),
    depth=72,
    width=40,
    bias=False,
    rank=0,
    residual=False,
    dtypes=None,
    seed=0,
):
    """`dtypes` has those that differ from `dtype`, for "lora", "norm", "residual" or "tables"."""
    draw = _Draw(device, dtype, seed, dtypes)
    floats = {"x": draw.input(rows, depth)} | draw.layer("", width, depth, bias, rank)
    if residual:
        floats["residual"] = draw.normal(*rows, width, role="residual")
    return _call(_linear, floats, draw.normal(*rows, width, role="residual" if residual else None))


def mlp_call(
    device,
    dtype=torch.bfloat16,
    *,
    rows=(3, 25),
    depth=72,
    inner=40,
    width=None,
    merged=False,
    kind="silu",
    biases=(),
    ranks=None,
    norms=(),
    zero_centered=(),
    residual=False,
    dtypes=None,
    seed=0,
):
    """`biases` and `ranks` name layers, and `zero_centered` norms. `residual` is a bool, or "x"."""
    draw, width = _Draw(device, dtype, seed, dtypes), depth if width is None else width
    shapes = {"gate": (2 * inner, depth)} if merged else {"gate": (inner, depth), "up": (inner, depth)}
    floats = {"x": draw.input(rows, depth)} | draw.layers(shapes | {"down": (width, inner)}, biases, ranks or {})
    floats |= draw.norms({"norm": depth}, norms)
    if residual is True:
        floats["residual"] = draw.normal(*rows, width, role="residual")
    options = {"kind": kind, "norms": norms, "zero_centered": zero_centered, "adds_x": residual == "x"}
    return _call(_mlp, floats, draw.normal(*rows, width, role="residual" if residual is True else None), options)


def attention_call(
    device,
    dtype=torch.bfloat16,
    *,
    rows=(3, 25),
    depth=72,
    heads=2,
    kv_heads=1,
    head_dim=64,
    pairs=None,
    table_rows=None,
    interleaved=False,
    biases=(),
    ranks=None,
    norms=(),
    zero_centered=(),
    returns_x=False,
    dtypes=None,
    seed=0,
):
    """Every token has angles of its own, or with `table_rows` a position. The tables don't have unit norm."""
    draw, counts = _Draw(device, dtype, seed, dtypes), {"q": heads, "k": kv_heads, "v": kv_heads}
    shapes = {name: (count * head_dim, depth) for name, count in counts.items()}
    floats = {"x": draw.input(rows, depth)} | draw.layers(shapes, biases, ranks or {})
    floats |= draw.norms({"norm": depth, "q_norm": head_dim, "k_norm": head_dim}, norms)
    table_shape = *(rows if table_rows is None else (table_rows,)), head_dim // 2 if pairs is None else pairs
    angles = {name: draw.normal(*table_shape, role="tables") for name in ("cos", "sin")}
    if table_rows is not None:
        angles["positions"] = torch.randint(table_rows, rows, generator=draw.generator, device=device)
    upstream = {name: draw.normal(*rows, count, head_dim) for name, count in counts.items()}
    if returns_x:
        upstream["stream"] = draw.normal(*rows, depth)
    options = {"norms": norms, "zero_centered": zero_centered, "interleaved": interleaved, "returns_x": returns_x}
    return _call(_attention, floats, upstream, options | {"head_dim": head_dim}, **angles)


# With one of everything.
full_linear_call = partial(linear_call, bias=True, rank=16, residual=True)
full_mlp_call = partial(mlp_call, biases=MLP_LAYERS, ranks={"gate": 8, "down": 16}, norms=("norm",), residual="x")
full_attention_call = partial(attention_call, biases=ATTENTION_LAYERS, ranks={"q": 8, "v": 16}, norms=ATTENTION_NORMS)


def parameters_of(call):
    return tuple(name for name in call.differentiable if name not in ("x", "residual"))


def frozen(call):
    """Only the inputs and the adapters get gradients."""
    names = (name for name in call.differentiable if name.rpartition("_")[2] in ("x", "residual", "a", "b"))
    return replace(call, differentiable=tuple(names))


def with_constant_residual(call):
    """For tests that write to gradients. As with any sum, the residual's is the very tensor that arrived."""
    return replace(call, differentiable=("x", *parameters_of(call)))


def dense_op(name, make, **others):
    parameters = parameters_of(make("cpu"))
    roles = {"parameters": parameters, "results_not_by_row": parameters, "judge": assert_accurate_among_neighbours}
    return Op(f"dense_{name}", make, is_for_training=True, is_composed=True, **roles, **others)


_HUGE = {"rows": (2**19 + 1,), "depth": 4096}
OPS = [
    dense_op(
        "linear",
        changed(full_linear_call, with_constant_residual),
        row_arguments=("x", "residual"),
        tile_edges={"rows": (64,), "depth": (64,), "width": (64,)},
        size_steps={"depth": (1, 8), "width": (1, 8)},
        huge=_HUGE | {"width": 4096, "residual": False},
        any_leading_dimensions=True,
    ),
    dense_op(
        "mlp",
        # With `x` as the residual, its gradient is rounded once in a plain call and twice in a traced one.
        changed(partial(full_mlp_call, residual=True), with_constant_residual),
        row_arguments=("x", "residual"),
        tile_edges={"rows": (64,), "depth": (64,), "inner": (64,)},
        size_steps={"depth": (1, 8), "inner": (1, 8)},
        huge=_HUGE | {"inner": 64, "residual": "x"},
        any_leading_dimensions=True,
    ),
    dense_op(
        "attention_inputs",
        full_attention_call,
        row_arguments=("x", "cos", "sin"),
        tile_edges={"rows": (64,), "depth": (64,), "pairs": (16,)},
        size_steps={"depth": (1, 8), "pairs": (1, 8)},
        huge=_HUGE,
    ),
]
