"""Declares the backward op of layers that share an input, and what forward keeps for it."""

from collections.abc import Callable

from torch import Tensor

from arcweld._dense.joints import Joint, JointBackward
from arcweld._dense.slots import PACKED_SCHEMA, SLOTS, layers_schema, parameter_names
from arcweld._library import Allocator, Args, Op


def _joints(count: int) -> dict[str, Joint]:
    slots = SLOTS[:count]
    return {
        "grad_weights": Joint(*(slot.weight for slot in slots)),
        "grad_biases": Joint(*(slot.bias for slot in slots)),
    }


WEIGHTS, BIASES = _joints(len(SLOTS)).values()


def declare_backward(
    name: str, count: int, arguments: str, *others: str, grad_x: Allocator, run: Callable[[Args], None]
) -> Op:
    """Of an op with `count` layers, that also differentiates `x` and `others`. `dtype` is the products'."""
    adapters = [name for slot in SLOTS[:count] for name in (slot.a, slot.b)]
    wants = ", ".join(f"bool wants_grad_{each}" for each in ("x", *parameter_names(count), *others))
    gradients = ", ".join(f"Tensor? grad_{each}" for each in ("x", "weights", "biases", *adapters, *others))
    layers = f"{layers_schema(count)}, {PACKED_SCHEMA}"
    schema = f"{name}_backward({arguments}, Tensor? x, ScalarType dtype, {layers}, {wants}) -> ({gradients})"
    return JointBackward(schema, _joints(count), {"grad_x": grad_x}, run=run)


def keep_input(args: Args) -> Args:
    """Only a weight or an adapter's `a` needs it, and only if it is trained."""
    parameters = (args.get(name) for slot in SLOTS for name in (slot.weight, slot.a))
    is_needed = any(each is not None and each.requires_grad for each in parameters)
    return {"x": args["x"] if is_needed else None, "dtype": args["x"].dtype}


def allocate_grad_x(args: Args) -> Tensor:
    grad_out: Tensor = args["grad_out"]
    return grad_out.new_empty(*grad_out.shape[:-1], args["weight0"].shape[1], dtype=args["dtype"])
