"""Reaching what PyTorch has no hook for."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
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


class _ClassAttributes:
    """What `vars` is for an object. That of a class cannot be written to."""

    def __init__(self, owner: type) -> None:
        self.owner, self.get = owner, vars(owner).get

    def __setitem__(self, name: str, value: Function) -> None:
        setattr(self.owner, name, value)

    def pop(self, name: str, _: None) -> None:
        if name in vars(self.owner):
            delattr(self.owner, name)


def _attributes_of(owner: object) -> Any:
    """A module's own `__setattr__` is too slow for a thousand of them a step."""
    return _ClassAttributes(owner) if isinstance(owner, type) else vars(owner)


class Patches:
    """They hold inside a `with`, which may be entered at every step."""

    def __init__(self, patches: list[Patch]) -> None:
        self.patches = [(_attributes_of(owner), name, value) for owner, name, value in patches]
        self.before: list[list[Any]] = []

    def __enter__(self) -> None:
        self.before.append([attributes.get(name) for attributes, name, _ in self.patches])
        try:
            for attributes, name, value in self.patches:
                attributes[name] = value
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        for (attributes, name, _), value in zip(self.patches, self.before.pop(), strict=True):
            if value is None:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def around(owner: object, name: str, wrapper: Function) -> AbstractContextManager[None]:
    return Patches([wrapping(owner, name, wrapper)])


def around_for_good(owner: object, name: str, wrapper: Function) -> None:
    _attributes_of(owner)[name] = wrapping(owner, name, wrapper)[2]
