"""The chunked delta rule's checks. They are Python's, since it is composed there."""

import torch
from torch import Tensor

from arcweld._arguments import BOOL, NUMBER, OPTIONAL_TENSOR, STRING, TENSOR, optional, require
from arcweld._library import Args

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INDICES = (torch.int32, torch.int64)
_SHAPES = {
    **dict.fromkeys(("q", "k"), ("B", "T", "H", "K")),
    "v": ("B", "T", "HV", "V"),
    **dict.fromkeys(("a", "b", "log_decay", "beta"), ("B", "T", "HV")),
    **dict.fromkeys(("A_log", "dt_bias"), ("HV",)),
}


def check_arguments(op: str, tensors: dict[str, Tensor], options: Args) -> None:
    bounds, state, layout, scale = (options[name] for name in ("cu_seqlens", "initial_state", "state_layout", "scale"))
    require(op, TENSOR, **tensors)
    require(op, OPTIONAL_TENSOR, cu_seqlens=bounds, initial_state=state)
    require(op, BOOL, return_state=options["wants_state"])
    require(op, optional(STRING), state_layout=layout)
    require(op, optional(NUMBER), scale=scale)
    if layout not in ("kv", "vk") and (layout is not None or state is not None or options["wants_state"]):
        raise ValueError(f"{op}: state_layout must be 'kv' or 'vk' when a state goes in or out, but is {layout!r}")
    if scale is not None and not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{op}: scale must be finite in float32, but is {scale}")

    sizes: dict[str, int] = {}

    def check(name: str, tensor: Tensor, form: tuple[str, ...], dtypes: tuple[torch.dtype, ...] = _FLOATS) -> None:
        if tensor.dtype not in dtypes:
            expected = f"{' or '.join(map(str, dtypes))}, but is {tensor.dtype}".replace("torch.", "")
            raise TypeError(f"{op}: {name} must be {expected}")
        if tensor.device != tensors["q"].device:
            raise ValueError(f"{op}: {name} must be on {tensors['q'].device} like q, but is on {tensor.device}")
        known = [axis for axis in form if axis in sizes]
        if tensor.ndim != len(form) or any(sizes[axis] != tensor.shape[form.index(axis)] for axis in known):
            given = f" with {' and '.join(f'{axis} = {sizes[axis]}' for axis in known)}" if known else ""
            raise ValueError(
                f"{op}: {name} must have shape [{', '.join(form)}]{given}, but has shape {list(tensor.shape)}"
            )
        sizes.update(zip(form, tensor.shape, strict=True))

    for name, tensor in tensors.items():
        check(name, tensor, _SHAPES[name])
    if sizes["HV"] > 0 and (sizes["H"] == 0 or sizes["HV"] % sizes["H"] != 0):
        raise ValueError(f"{op}: v's heads HV must be a multiple of q's heads H = {sizes['H']}, but is {sizes['HV']}")
    sizes["N"] = sizes["B"]
    if bounds is not None:
        check("cu_seqlens", bounds, ("N + 1",), _INDICES)
        if sizes["B"] != 1:
            raise ValueError(f"{op}: q's batch size B must be 1 with cu_seqlens, but is {sizes['B']}")
        if sizes["N + 1"] == 0:
            raise ValueError(f"{op}: cu_seqlens must have at least one entry, but has none")
        sizes["N"] = sizes["N + 1"] - 1
    if state is not None:
        check("initial_state", state, ("N", "HV", "K", "V") if layout == "kv" else ("N", "HV", "V", "K"))
