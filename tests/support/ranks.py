"""Runs a function in several real processes, as the ranks of one group."""

import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["graphpdl.models.decoder"])


@dataclass
class Ending:
    status: int | None
    """None for a process that hung."""
    output: str
    result: object


def environment(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts joined by sockets."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return loopback | {"NCCL_HOSTID": f"host {rank}", "OMP_NUM_THREADS": "1"}


def launch(count, function, *arguments, device="cpu", group_seconds=100, seconds=120):
    """Each rank calls `function(group, device, *arguments)`, which must be importable."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        work = folder, count, function, arguments, torch.device(device), group_seconds
        processes = [_processes.Process(target=_rank, args=(r, *work)) for r in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        return [_ending(folder, rank, status) for rank, status in enumerate(statuses)]


def results(count, function, *arguments, **options):
    endings = launch(count, function, *arguments, **options)
    report = "\n".join(f"exit status {each.status}\n{each.output[-3000:]}" for each in endings)
    assert all(each.status == 0 for each in endings), report
    return [each.result for each in endings]


def _rank(rank, folder, count, function, arguments, device, group_seconds):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.update(environment(rank))
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        f"file://{folder}/store",
        timedelta(seconds=group_seconds),
        count,
        rank,
    )
    torch.save(function(dist.group.WORLD, device, *arguments), folder / f"{rank}.pt")
    dist.destroy_process_group()


def _ending(folder, rank, status):
    log, saved = folder / f"{rank}.log", folder / f"{rank}.pt"
    result = torch.load(saved, weights_only=False) if saved.exists() else None
    return Ending(status, log.read_text(errors="replace") if log.exists() else "", result)
