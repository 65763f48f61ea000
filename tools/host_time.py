"""Saves the host's time for an eager call of each decode op, with its outputs given: `host_time.py FILE [DEVICE]`."""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import arcweld
from arcweld.bench import _hardware
from arcweld.bench._files import replace_file
from arcweld.bench._suites import decode

LOOPS, CALLS = 7, 300


def calls(device: torch.device) -> dict[str, Callable[[], object]]:
    def with_outputs(name: str, *outputs: str, **options: Any) -> Callable[[], object]:
        suite, op = getattr(decode, name), getattr(arcweld, name)
        inputs = suite.case(*suite.shapes[0], dtype=torch.bfloat16, device=device).inputs | options
        results = op(**inputs)
        return partial(op, **inputs, **dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True)))

    x, out = torch.ones(2, 4096, dtype=torch.bfloat16, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    return {
        "torch.add(out=)": partial(torch.add, x, x, out=out),
        "gdn_decode": with_outputs("gdn_decode", "out", state_layout="vk", slots=slots),
        "block_topk": with_outputs("block_topk", "out"),
        "block_topk_pages": with_outputs("block_topk_pages", "page_table", "lengths"),
        "silu_mul_nvfp4": with_outputs("silu_mul_nvfp4", "packed", "scales"),
    }


def main(path: str, device_name: str = "cuda") -> None:
    device = _hardware.choose_device(device_name)
    # Each loop starts on an idle device, and is too short to fill its queue.
    wait = _hardware.clock_for(device).synchronize
    seconds = {
        name: min(timeit.repeat(call, wait, repeat=LOOPS, number=CALLS)) / CALLS for name, call in calls(device).items()
    }
    hardware = "; ".join(_hardware.summary(_hardware.describe(each)) for each in (device, torch.device("cpu")))
    text = json.dumps({"hardware": f"{hardware}; torch {torch.__version__}", "seconds": seconds}, indent=1)
    replace_file(Path(path), f"{text}\n".encode())
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
