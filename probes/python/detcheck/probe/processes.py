"""Runs a function in forked processes, so that nothing which it does outlasts it."""

import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO, NoReturn, TypeVar, cast

from ..errors import TraceError, describe

T = TypeVar("T")


def _send_result(writing: int, function: Callable[[int], object], index: int) -> NoReturn:
    try:
        with open(writing, "wb") as pipe:
            try:
                pickle.dump(function(index), pipe)
            except Exception as error:
                pickle.dump(TraceError(describe(error)), pipe)
    finally:
        sys.stdout.flush()
        os._exit(0)


def _receive(pipe: BinaryIO, pid: int) -> object:
    with pipe:
        sent = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not sent:
        cause = f"died of {signal.Signals(-status).name}" if status < 0 else "ended early"
        return TraceError(f"the model's process {cause}")
    return pickle.loads(sent)


def in_children(function: Callable[[int], T], n: int = 1) -> list[T]:
    """`function(i)` of each of n processes. The first to fail ends those that may wait for it."""
    going: dict[BinaryIO, tuple[int, int]] = {}
    results = {}
    try:
        for index in range(n):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                _send_result(writing, function, index)
            os.close(writing)
            going[open(reading, "rb")] = index, pid  # noqa: SIM115
        while going:
            pipe = select.select(list(going), [], [])[0][0]
            index, pid = going.pop(pipe)
            results[index] = _receive(pipe, pid)
            if isinstance(error := results[index], TraceError):
                raise TraceError(f"rank {index}: {error}") if n > 1 else error
    finally:
        for pipe, (_, pid) in going.items():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            pipe.close()
    return [cast(T, results[index]) for index in range(n)]
