"""The program's orders, and the replies to them: two files in a folder that both can reach."""

import fcntl
import json
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import describe

QUICK, SLOW = 0.005, 0.1  # seconds between looks: for a minute after an order, and from then on


class Order:
    def __init__(self, text: str) -> None:
        self.lines = [line.partition(" ")[::2] for line in text.split("\n")]

    def all(self, key: str) -> list[str]:
        return [value for own, value in self.lines if own == key]

    def __getitem__(self, key: str) -> str:
        return next(iter(self.all(key)), "")


Answer = Callable[[Order], Mapping[str, Any]]


def _reply(folder: Path, order: Order, answer: Answer) -> None:
    try:
        reply = answer(order)
    except Exception as error:
        reply = {"error": describe(error)}
    draft = folder / f"reply.{threading.get_native_id()}"
    draft.write_text(json.dumps({**reply, "id": order["id"]}))
    draft.replace(folder / "reply")


def _is_abandoned(folder: Path) -> bool:
    """A check that was killed must not leave a server recording, or pinned."""
    with suppress(OSError), open(folder / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _answer_for_ever(folder: Path, answer: Answer) -> None:
    """Each system call here takes the interpreter from the model's thread."""
    answered, since, lock_due, is_recording = "", 0.0, 0.0, False
    with suppress(OSError, ValueError, KeyError):
        answered = json.loads((folder / "reply").read_text())["id"]
    while True:
        with suppress(OSError, ValueError):
            order = Order((folder / "order").read_text())
            if order["id"] != answered:
                answered, since = order["id"], time.monotonic()
                is_recording = order["do"] in ("begin", "mark")
                _reply(folder, order, answer)
            elif is_recording and time.monotonic() > lock_due:
                lock_due = time.monotonic() + SLOW
                if _is_abandoned(folder):
                    is_recording = False
                    _reply(folder, Order("id abandoned\ndo end"), answer)
        time.sleep(QUICK if time.monotonic() < since + 60 else SLOW)


def answer_in_background(folder: Path, answer: Answer) -> None:
    threading.Thread(target=_answer_for_ever, args=(folder, answer), daemon=True).start()
