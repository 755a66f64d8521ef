"""Answers the program's jobs: one line of JSON in, and one byte out once the result is written.

Started by the program, it imports what is slow to import and runs no op itself. Each job gets a
forked process that loads the model afresh, so no run sees what an earlier one did.
"""

import gc
import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import TraceError
from . import loading
from .job import Json, Survey, explain_calls, prompt_ids, run_job
from .survey import survey


def serve(jobs: BinaryIO, replies: BinaryIO | RawIOBase, answer: Callable[[Json], Json]) -> None:
    for line in jobs:
        job = json.loads(line)
        try:
            outcome = answer(job)
        except Exception as error:
            outcome = {"error": _describe(error)}
        Path(job["result"]).write_text(json.dumps(outcome))
        replies.write(b"\n")
        replies.flush()


def _describe(error: Exception) -> str:
    if isinstance(error, TraceError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _in_child(function: Callable[[], Any]) -> Any:
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                try:
                    pickle.dump(function(), pipe)
                except Exception as error:
                    pickle.dump(TraceError(_describe(error)), pipe)
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        sent = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not sent:
        cause = f"died of {signal.Signals(-status).name}" if status < 0 else "ended early"
        raise TraceError(f"the model's process {cause}")
    if isinstance(result := pickle.loads(sent), TraceError):
        raise result
    return result


def main() -> None:
    jobs, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # what the model prints goes to the log
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    surveys: dict[str, Survey] = {}

    def look(job: Json) -> tuple[Survey, list[str]]:
        """Also the files of transformers that the model is made of, to be imported only once."""
        loaded = loading.load(job["torch"])
        files = {type(module).__module__ for module in loaded.model.modules()}
        shared = sorted(name for name in files if name.startswith("transformers.models."))
        return survey(loaded.model, prompt_ids(loaded, job["requests"][0])), shared

    def answer(job: Json) -> Json:
        if "calls" in job:
            return dict(_in_child(lambda: explain_calls(job)))
        settings = job["torch"]
        if "trace" in job:
            from ..steering import judge_trace

            loading.import_ahead(settings)
            return dict(_in_child(lambda: judge_trace(job)))
        model = json.dumps([settings.get(key) for key in ("model", "load", "attention")])
        if model not in surveys:
            loading.import_ahead(settings)
            surveys[model], shared = _in_child(lambda: look(job))
            for name in shared:
                importlib.import_module(name)
            gc.freeze()  # or a child's collections would copy every page
        return dict(_in_child(lambda: run_job(loading.load(settings), surveys[model], job)))

    serve(jobs, replies, answer)
