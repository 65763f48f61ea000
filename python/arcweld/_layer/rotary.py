"""Rotary position embeddings."""

from torch import Tensor

from arcweld._library import Args, Op, call_native, define_writing_op, like


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """Rotates each pair among the first `R` elements of every head. The others pass through.

        y1 = x1 * cos - x2 * sin        y2 = x2 * cos + x1 * sin

    Args:
        x: `[B, S, heads, D]` or `[S, heads, D]`, with any strides. The only argument that gets a gradient.
        cos: `[S, R/2]` or `[B, S, R/2]`, or with `positions` `[P, R/2]`. `R` is at most `D`. It may have another float
            dtype than `x`. Here and in `positions`, a batch size of 1 serves every sequence.
        sin: Like `cos`. The two need not have unit norm.
        positions: `[S]` or `[B, S]`, int32 or int64: each token's row of the tables. One outside `[0, P)` raises
            `IndexError` on the CPU. On a GPU the whole token becomes NaN and its gradient 0, unless the call is under
            `arcweld.checked()`.
        interleaved: Pairs element `2i` with `2i + 1`, and not `i` with `i + R/2`.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.
    """
    out: Tensor = _forward(x=x, cos=cos, sin=sin, positions=positions, interleaved=interleaved)
    return out


def rotary_(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`rotary` in place. Returns `x`, which must not overlap itself or the other arguments.

    Autograd treats it as one of PyTorch's own in-place ops. So if `x` needs a gradient, it may be a slice or a
    transpose of a layer's output, but not a leaf, nor one of the results of `split`, `chunk` or `unbind`.
    """
    _in_place(x=x, cos=cos, sin=sin, positions=positions, interleaved=interleaved)
    return x


def check_positions(op: str, args: Args) -> None:
    cos, positions = args["cos"], args["positions"]
    if positions is not None and cos.ndim == 2:  # The op itself refuses any other.
        call_native("check_positions", {"positions": positions.cpu(), "table_rows": len(cos), "op": op})


_ANGLES = "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"
_backward = Op(f"rotary_backward(Tensor grad_out, {_ANGLES}) -> Tensor grad_x", results={"grad_x": like("grad_out")})
_forward = Op(
    f"rotary(Tensor x, {_ANGLES}) -> Tensor out", results={"out": like("x")}, check=check_positions, backward=_backward
)
_in_place = define_writing_op(f"rotary_(Tensor(a!) x, {_ANGLES}) -> ()", check=check_positions, backward=_backward)
