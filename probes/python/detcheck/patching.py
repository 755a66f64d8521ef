"""Reaching what PyTorch has no hook for."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Function = Callable[..., Any]
Patch = tuple[object, str, Function]


def wrapping(owner: object, name: str, wrapper: Function) -> Patch:
    """Turns calls of a method, of one object or of a class, into `wrapper(method, ...)`."""
    method = getattr(owner, name)

    @functools.wraps(method)  # transformers reads the signatures of its own methods
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    return owner, name, wrapped


def _assign(owner: object, name: str, value: Function | None) -> None:
    """None removes it. A module's own `__setattr__` is too slow for a thousand of them a step."""
    if isinstance(owner, type):
        setattr(owner, name, value) if value else delattr(owner, name)
    elif value:
        vars(owner)[name] = value
    else:
        vars(owner).pop(name, None)


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    before = [(owner, name, vars(owner).get(name)) for owner, name, _ in patches]
    try:
        for patch in patches:
            _assign(*patch)
        yield
    finally:
        for owner, name, value in before:
            _assign(owner, name, value)


def around(owner: object, name: str, wrapper: Function) -> AbstractContextManager[None]:
    return patched([wrapping(owner, name, wrapper)])


def around_for_good(owner: object, name: str, wrapper: Function) -> None:
    _assign(*wrapping(owner, name, wrapper))
