"""Checks of the runner itself: kernels whose times are known, through the same path as any other."""

import torch
from torch import Tensor

from arcweld._probe import move_bytes
from arcweld.bench import Case, Suite, Variant, Work


def copy_case(size: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    return Case(inputs={"source": source}, forward=Work(read=size, written=size))


def make_destination(source: Tensor) -> dict[str, Tensor]:
    return {"destination": torch.empty_like(source)}


def fill_one_byte(source: Tensor) -> None:
    """The least that PyTorch itself can launch."""
    source.new_ones(1)


def probe(name: str, *, dependent_launch: bool) -> Variant:
    def forward(source: Tensor, destination: Tensor) -> Tensor | None:
        move_bytes(source, destination, dependent_launch=dependent_launch)
        return destination if len(source) else None

    return Variant(name, forward, prepare=make_destination, devices=["cuda"])


floor_copy = Suite(
    "floor_copy",
    dims=["bytes"],
    shapes=[(1 << 20,), (1 << 24,), (1 << 30,)],
    cpu_shapes=[(1 << 20,), (1 << 24,)],
    case=copy_case,
    reference=lambda source: source.clone(),
    variants=[
        Variant("copy_", lambda source, destination: destination.copy_(source), prepare=make_destination),
        probe("kernel", dependent_launch=False),
    ],
)

floor_launch = Suite(
    "floor_launch",
    dims=[],
    shapes=[()],
    case=lambda dtype, device: Case(
        inputs={"source": torch.empty(0, dtype=torch.uint8, device=device)}, forward=Work(), label="empty kernel"
    ),
    reference=fill_one_byte,
    outputs=[],
    variants=[probe("plain", dependent_launch=False), probe("dependent", dependent_launch=True)],
)


def product_case(rows: int, depth: int, columns: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    left, right = (torch.randn(count, depth, dtype=dtype, device=device) for count in (rows, columns))
    work = Work(
        read=left.nbytes + right.nbytes, written=rows * columns * dtype.itemsize, flops=2 * rows * depth * columns
    )
    return Case(inputs={"left": left, "right": right}, forward=work)


def products(name: str, count: int) -> Variant:
    def forward(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        for _ in range(count):
            torch.mm(left, right.T, out=out)
        return out

    return Variant(name, forward, prepare=lambda left, right: {"out": left.new_empty(len(left), len(right))})


# A fair schedule gives these ratios of 1 and 4, whatever the power cap does.
floor_product = Suite(
    "floor_product",
    dims=["M", "K", "N"],
    shapes=[(4096, 2048, 32768)],
    cpu_shapes=[(256, 256, 2048)],
    case=product_case,
    reference=lambda left, right: left @ right.T,
    floor=products("one bare product", 1),
    variants=[products("once", 1), products("four-times", 4)],
)
