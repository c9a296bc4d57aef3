"""Calls on threads that, unlike an executor's, do not hold up the server's exit."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


@contextmanager
def every(seconds: float, *chores: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, does them at once and then again and again. They must not raise."""
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.is_set():
            for chore in chores:
                chore()
            stopping.wait(seconds)

    in_background("chores", repeat)
    try:
        yield
    finally:
        stopping.set()
