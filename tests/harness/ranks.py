"""Processes that form a `torch.distributed` world on loopback, and run test functions on request."""

import contextlib
import functools
import multiprocessing
import os
import runpy
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import arcweld

TIMEOUT_SECONDS = 180
# How long the other ranks get once one has failed. They are most likely waiting for it in a collective.
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device

    def gather(self, value):
        """Every rank's value."""
        values = [None] * self.count
        dist.all_gather_object(values, value)
        return values


def _serve(connection, store, transport, rank):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if rank.device.type == "cuda":
        torch.cuda.set_device(0)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(transport, store.as_uri(), timeout, rank.count, rank.index)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments, is_portable = connection.recv()
        try:
            with arcweld.force_portable() if is_portable else contextlib.nullcontext():
                load(path)[name](rank=rank, **arguments)
            connection.send(None)
        except BaseException:  # pytest's failures aren't Exceptions.
            connection.send(f"Rank {rank.index}: {traceback.format_exc()}")


class World:
    """Starts on first use, and again after a test that left a rank stuck or dead. All its ranks share one device."""

    def __init__(self, transport, device, size, new_folder):
        self._ranks = [Rank(index, size, torch.device(device)) for index in range(size)]
        self._transport, self._new_folder = transport, new_folder
        self._processes = {}

    def run(self, path, name, arguments, is_portable):
        """Calls the function `name` of the file `path` on every rank, and returns their failures."""
        if not self._processes:
            self._start()
        for connection in self._processes:
            connection.send((str(path), name, arguments, is_portable))
        failures, pending, deadline = [], list(self._processes), time.monotonic() + TIMEOUT_SECONDS
        with contextlib.suppress(EOFError, ConnectionError):
            while pending and (ready := wait(pending, deadline - time.monotonic())):
                if failure := ready[0].recv():
                    failures.append(failure)
                    deadline = time.monotonic() + GRACE_SECONDS
                pending.remove(ready[0])
        if pending:
            failures.append(f"No answer from {', '.join(self._processes[each].name for each in pending)}")
            self.stop()
        return failures

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.join()
        self._processes = {}

    def _start(self):
        context, store = multiprocessing.get_context("forkserver"), self._new_folder() / "store"
        # Imported once for all ranks. None of these starts CUDA, which wouldn't survive the fork.
        context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
        for rank in self._ranks:
            ours, theirs = context.Pipe()
            arguments = (theirs, store, self._transport, rank)
            self._processes[ours] = context.Process(
                target=_serve, args=arguments, name=f"rank {rank.index}", daemon=True
            )
            self._processes[ours].start()
            theirs.close()
