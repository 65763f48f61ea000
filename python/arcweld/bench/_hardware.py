"""The device that a run uses, and the software on it."""

import platform
from collections.abc import Iterable
from importlib import metadata

import torch

import arcweld
from arcweld.bench._clock import Clock
from arcweld.bench._cuda import CudaClock
from arcweld.bench._errors import UsageError
from arcweld.bench._results import Datasheet, Hardware

# GB/s and dense 16-bit TFLOP/s, by the name that the driver gives.
_DATASHEETS = {
    "NVIDIA A100-SXM4-40GB": (1555, 312),
    "NVIDIA A100-SXM4-80GB": (2039, 312),
    "NVIDIA A100 80GB PCIe": (1935, 312),
    "NVIDIA H100 80GB HBM3": (3350, 989),
    "NVIDIA H100 PCIe": (2000, 756),
    "NVIDIA H100 NVL": (3900, 835),
    "NVIDIA H200": (4800, 989),
}


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def choose_device(name: str | None) -> torch.device:
    """By default the first GPU that this build runs on, and else the CPU."""
    cpu, *gpus = devices()
    if name is None:
        return next((gpu for gpu in gpus if arcweld.backend(gpu)), cpu)
    known = {str(device): device for device in (cpu, *gpus)}
    if (device := known.get("cuda:0" if name == "cuda" else name)) is None:
        raise UsageError(f"no device {name!r}: PyTorch finds {', '.join(known)}")
    return device


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else Clock()


def datasheet(name: str, dtype: torch.dtype) -> Datasheet | None:
    if name not in _DATASHEETS:
        return None
    gigabytes, half_teraflops = _DATASHEETS[name]
    teraflops = half_teraflops / 2 if dtype == torch.float32 else half_teraflops  # In TF32, on the tensor cores.
    return Datasheet(bandwidth=gigabytes * 1e9, flops=teraflops * 1e12)


def describe(device: torch.device) -> Hardware:
    backend = arcweld.backend(device)
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return Hardware(device_type="cpu", name=name, processors=torch.get_num_threads(), backend=backend)
    gpu = torch.cuda.get_device_properties(device)
    return Hardware(
        device_type="cuda",
        name=gpu.name,
        processors=gpu.multi_processor_count,
        backend=backend,
        memory=gpu.total_memory,
    )


def summary(hardware: Hardware) -> str:
    if hardware.memory is None:
        return f"{hardware.name}, {hardware.processors} threads"
    return f"{hardware.name}, {hardware.processors} SMs, {hardware.memory / 2**30:.0f} GiB"


def versions(clock: Clock, modules: Iterable[str]) -> dict[str, str]:
    """Of Arcweld, what it runs on, and the distributions that provide `modules`."""
    found = {"arcweld": arcweld.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    top_level = set(modules) - found.keys()
    if isinstance(clock, CudaClock):
        found |= {"cuda": str(torch.version.cuda), "driver": clock.driver or "unknown"}
        top_level.add("triton")
    providers = metadata.packages_distributions() if top_level else {}
    return found | {name: metadata.version(name) for module in sorted(top_level) for name in providers.get(module, ())}
