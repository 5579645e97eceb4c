"""Interleaved timing, and peak memory."""

import contextlib
import ctypes
import importlib.util
import platform
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._ops import extension
from .cases import BASELINE, COMPILED, Step

_ROUNDS = 7
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def level_the_field(retain: bool = True) -> str:
    """Give torch its best case for the rest of the process, and name the allocator's state.

    glibc hands large arrays back to the system, so each step faults their pages in again, and torch
    makes more of them than we do. Where `ATEN_CPU_CAPABILITY` holds torch to AVX2, it holds us too.
    """
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        extension.native.use_instruction_set("avx2")
    if not retain or platform.libc_ver()[0] != "glibc":
        return "default"
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    return "retaining" if mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1) else "default"


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def _seconds(step: Step, calls: int, device: str) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    _wait(device)
    return (time.perf_counter() - start) / calls


def times(steps: dict[str, Step], device: str, seconds: float) -> dict[str, np.ndarray]:
    """Seconds a call, in each of several rounds. The steps take turns, for about `seconds` each."""
    calls = {}
    for name, step in steps.items():
        step()  # compiles, and faults its memory in
        calls[name] = max(1, int(seconds / _ROUNDS / _seconds(step, 1, device)))
    rounds = [
        [_seconds(step, calls[name], device) for name, step in steps.items()]
        for _ in range(_ROUNDS)
    ]
    return dict(zip(steps, np.array(rounds).T, strict=True))


def best_of_torch(rounds: dict[str, np.ndarray]) -> np.ndarray:
    """The rounds of the faster of torch's eager and compiled loss, if both were timed."""
    return min((rounds[name] for name in (BASELINE, COMPILED) if name in rounds), key=np.median)


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise OSError(f"the kernel does not report {field}")
    return int(found[1]) * 1024


def peak_bytes(step: Step, device: str) -> int | None:
    """The most memory that a call adds. On a CPU it is resident memory, and needs Linux."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
        before = _status_bytes("VmRSS")
        step()
        return max(0, _status_bytes("VmHWM") - before)
    except OSError:
        return None


def compare(steps: dict[str, Step], device: str, seconds: float) -> list[dict[str, Any]]:
    """A record for each step, with its time as a multiple of torch's in the same rounds."""
    measured = times(steps, device, seconds)
    return [
        {
            "case": name,
            "median_ms": float(np.median(rounds) * 1e3),
            "p20_ms": float(np.quantile(rounds, 0.2) * 1e3),
            "p80_ms": float(np.quantile(rounds, 0.8) * 1e3),
            "ratio": float(np.median(rounds / measured[BASELINE])),
            "ratio_to_best": float(np.median(rounds / best_of_torch(measured))),
            "peak_bytes": peak_bytes(steps[name], device),
        }
        for name, rounds in measured.items()
    ]


def machine(device: str) -> dict[str, Any]:
    """The hardware and the versions that a figure belongs to."""
    record: dict[str, Any] = {"hardware": platform.processor() or platform.machine()}
    if device != "cpu":
        record["hardware"] = torch.cuda.get_device_name(device)
        if importlib.util.find_spec("triton"):  # under ROCm its distribution has another name
            record["triton"] = importlib.import_module("triton").__version__
    else:
        with contextlib.suppress(OSError):
            if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
                record["hardware"] = found[1]
        record["instruction_set"] = extension.native.instruction_set()
        record["threads"] = torch.get_num_threads()
    return {**record, "torch": torch.__version__, "python": platform.python_version()}
