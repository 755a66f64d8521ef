"""Reaching what PyTorch has no hook for."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Function = Callable[..., Any]


@contextmanager
def around(owner: object, name: str, wrapper: Function) -> Iterator[None]:
    """Turns calls of a method, of one object or of a class, into `wrapper(method, ...)`."""
    method = getattr(owner, name)
    is_own = name in vars(owner)

    @functools.wraps(method)  # transformers reads the signatures of its own methods
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, method)
        else:
            delattr(owner, name)
