"""The same values, laid out awkwardly. The memory between them holds NaN, or an index far out of range."""

import torch


def _filler(dtype):
    if dtype.is_floating_point:
        return float("nan")
    return False if dtype == torch.bool else min(2**30, torch.iinfo(dtype).max)


def _within(tensor, shape, select):
    return select(tensor.new_full(shape, _filler(tensor.dtype))).copy_(tensor)


def _padded_rows(padding):
    def layout(tensor):
        *rows, width = tensor.shape
        return _within(tensor, (*rows, width + padding), lambda buffer: buffer[..., :width])

    return layout


def _every_other(tensor):
    *rows, width = tensor.shape
    return _within(tensor, (*rows, 2 * width), lambda buffer: buffer[..., ::2])


def _transposed(tensor):
    return _within(tensor, tensor.shape[::-1], lambda buffer: buffer.permute(*reversed(range(tensor.ndim))))


def _odd_start(tensor):
    return _within(tensor, (tensor.numel() + 1,), lambda buffer: buffer[1:].view(tensor.shape))


def broadcast(axis):
    """Stride 0. Unlike the others, this changes the values."""
    return lambda tensor: tensor.narrow(axis, 0, 1).expand(tensor.shape)


LAYOUTS = {
    "aligned row stride": _padded_rows(8),
    "odd row stride": _padded_rows(1),
    "every other element": _every_other,
    "transposed": _transposed,
    "odd start": _odd_start,
    "stride 0 first": broadcast(0),
    "stride 0 last": broadcast(-1),
}


def random_layout(tensor, dice, *, unit_strides=None):
    """Dimensions in any order, each with any padding, from any start. Half the time all stay aligned to 16 bytes.

    `unit_strides` has the dimensions of which one must keep a stride of 1.
    """
    gaps = dice.choice([(0, 0, 8, 16), (0, 1, 2, 3, 4)])
    outwards = list(reversed(range(tensor.ndim)))
    if dice.one_in(2):
        outwards[1:] = dice.sample(outwards[1:], len(outwards[1:]))
    if outwards and dice.one_in(3):
        outwards.insert(0, outwards.pop(outwards.index(dice.choice(unit_strides or outwards))))
    strides, span = [0] * tensor.ndim, 2 if not unit_strides and dice.one_in(8) else 1
    for axis in outwards:
        strides[axis] = span
        span = span * max(tensor.shape[axis], 1) + dice.choice(gaps)
    start = dice.choice(gaps)
    return _within(tensor, (start + span,), lambda buffer: buffer.as_strided(tensor.shape, strides, start))


def stored_transposed(call, *names):
    return call.with_tensors(**{name: call.tensors[name].mT.contiguous().mT for name in names})


def contiguous_copy(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def copy_in_same_layout(tensor, device=None):
    storage = tensor.new_empty(0).set_(tensor.untyped_storage())
    return storage.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
