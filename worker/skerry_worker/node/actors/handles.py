"""Ray's actor handles, with the types of the actors' own methods."""

import re
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

import ray

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

INLINE_BYTES = 2**15


class Pending(Protocol[R_co]):
    """An `ObjectRef`."""

    def __await__(self) -> Generator[Any, None, R_co]: ...


@dataclass(frozen=True)
class Handle(Generic[A]):
    actor: Any
    options: dict[str, int] = field(default_factory=dict)

    @overload
    def call(
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Pending[R]: ...
    @overload
    def call(
        self, method: Callable[Concatenate[A, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]: ...
    def call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        remote = getattr(self.actor, method.__name__)
        return (remote.options(**self.options) if self.options else remote).remote(*args, **kwargs)

    def once(self) -> Self:
        """Its calls are not made again if the actor dies."""
        return type(self)(self.actor, {"max_task_retries": 0})

    def kill(self) -> None:
        ray.kill(self.actor)


def launcher(actor: Callable[P, A], **options: Any) -> Callable[P, Handle[A]]:
    """Starts an actor with these of Ray's options. Its calls are many, so Ray records none."""
    prepared = _remote(actor).options(enable_task_events=False, **options)
    return lambda *args, **kwargs: Handle(prepared.remote(*args, **kwargs))


def named(pattern: str) -> dict[str, Handle[Any]]:
    """The living actors whose whole names match."""
    found: dict[str, Handle[Any]] = {}
    for name in ray.util.list_named_actors():
        if re.fullmatch(pattern, name):
            with suppress(ValueError):  # it has just died
                found[name] = Handle(ray.get_actor(name))
    return found


def shared(value: R, size: int) -> R:
    """An argument for many calls. Ray would store and send a large one anew for each."""
    return ray.put(value) if size > INLINE_BYTES else value


def get(pending: Pending[R], timeout: float) -> R:
    return ray.get(pending, timeout=timeout)


def is_ready(pending: Pending[Any], timeout: float) -> bool:
    return bool(ray.wait([pending], timeout=timeout)[0])


@cache
def _remote(actor: Any) -> Any:
    return ray.remote(actor)
