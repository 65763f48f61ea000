"""The best rates that this device reaches in this run, and the trivial kernel that moves a case's bytes."""

import statistics
import time
from functools import partial

import torch
from torch import Tensor

import arcweld
from arcweld._probe import move_bytes
from arcweld.bench._call import InputSet
from arcweld.bench._clock import EVICTION_FACTOR, Action, Clock
from arcweld.bench._results import Ceilings
from arcweld.bench._suite import Variant, Work

_PRODUCT_SIZE = {"cpu": 768, "cuda": 8192}
_BURST_PRODUCTS = 7
_PAUSE_TURNS = 20
_SUSTAINED_TURNS = 60
_EMPTY_KERNELS = 1000


def has_probe(device: torch.device) -> bool:
    return device.type == "cuda" and arcweld.backend(device) is not None


def random_bytes(count: int, device: torch.device) -> Tensor:
    return torch.randint(256, (count,), dtype=torch.uint8, device=device)


def _move_with_torch(source: Tensor, destination: Tensor) -> None:
    common = min(len(source), len(destination))
    destination[:common].copy_(source[:common])
    if len(source) > common:
        source[common:].max()
    if len(destination) > common:
        destination[common:].fill_(1)


def same_bytes_floor(work: Work, device: torch.device) -> tuple[Variant, InputSet]:
    move = partial(move_bytes, dependent_launch=True) if has_probe(device) else _move_with_torch
    variant = Variant(
        "same bytes",
        lambda source, destination: move(source, destination),
        prepare=lambda source: {"destination": source.new_empty(work.written)},
    )
    return variant, InputSet({"source": random_bytes(work.read, device)})


def _times(clock: Clock, action: Action, count: int, *, pause: float = 0.0) -> list[float]:
    action()
    cost = clock.estimate(action, reset=lambda: None)
    time.sleep(pause)
    readings = [clock.time(action, cost) for _ in range(count)]
    return [reading.seconds() for reading in readings]


def _bandwidths(clock: Clock) -> dict[str, float]:
    on_gpu = clock.device.type == "cuda"
    size = min(clock.spare_bytes, 1 << 31) // 16 * 16 if on_gpu else EVICTION_FACTOR * clock.cache_bytes
    source = torch.rand(size // 4, dtype=torch.float32, device=clock.device)
    destination = torch.empty_like(source)
    copy: list[Action] = [lambda: destination.copy_(source)]
    read: list[Action] = [source.sum]
    fill: list[Action] = [lambda: destination.fill_(1)]
    if has_probe(clock.device):
        source_bytes, destination_bytes = source.view(torch.uint8), destination.view(torch.uint8)
        copy.append(partial(move_bytes, source_bytes, destination_bytes))
        read.append(partial(move_bytes, source_bytes, destination_bytes[:0]))
        fill.append(partial(move_bytes, source_bytes[:0], destination_bytes))

    def best(actions: list[Action]) -> float:
        return min(statistics.median(_times(clock, action, 15 if on_gpu else 3)) for action in actions)

    return {
        "copy_bandwidth": 2 * size / best(copy),
        "read_bandwidth": size / best(read),
        "fill_bandwidth": size / best(fill),
    }


def _product_rates(clock: Clock, dtype: torch.dtype, turn_seconds: float) -> dict[str, float]:
    size = _PRODUCT_SIZE[clock.device.type]
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=clock.device)
    product = partial(torch.mm, left, right.T, out=out)
    burst = statistics.median(_times(clock, product, _BURST_PRODUCTS, pause=_PAUSE_TURNS * turn_seconds))
    run = _times(clock, product, max(round(_SUSTAINED_TURNS * turn_seconds / burst), 2))
    sustained = statistics.fmean(run[len(run) // 2 :])
    return {"burst_flops": 2 * size**3 / burst, "sustained_flops": 2 * size**3 / sustained}


def _empty_kernel_seconds(clock: Clock, *, dependent_launch: bool) -> float:
    nothing = random_bytes(0, clock.device)
    launch = partial(move_bytes, nothing, nothing, dependent_launch=dependent_launch)
    replay = clock.capture(lambda: [launch() for _ in range(_EMPTY_KERNELS)], warm_up=launch)
    return statistics.median(_times(clock, replay, 15)) / _EMPTY_KERNELS


def measure_ceilings(clock: Clock, dtype: torch.dtype, turn_seconds: float) -> Ceilings:
    figures = _bandwidths(clock)
    # Before the products, which pull the clock down.
    if has_probe(clock.device):
        figures["empty_kernel"] = _empty_kernel_seconds(clock, dependent_launch=False)
        figures["dependent_empty_kernel"] = _empty_kernel_seconds(clock, dependent_launch=True)
    return Ceilings(**figures, **_product_rates(clock, dtype, turn_seconds))
