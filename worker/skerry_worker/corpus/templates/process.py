"""Chat templates run in a process of their own, with bounds on its time and memory.

A template is a stranger's program. Jinja's sandbox keeps it from files, but one expression can
fill the memory, or run for ever in code that no Python can interrupt.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Chat, ChatFormat, Written
from skerry_worker.corpus.templates.examples import Template
from skerry_worker.corpus.templates.sandbox import GROWS, TemplateFault

RENDER_SECONDS = 3.0
"""Of CPU time, so that a busy node refuses nothing. Real templates take milliseconds."""
MEMORY_BYTES = 2**30
OUT_OF_MEMORY = 3


class TemplateProcess:
    """Starts with the first chat, and ends with `close` or with its parent."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._child: Any = None

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with suppress(BrokenPipeError), self._child:  # closes the pipes, and waits
                self._child = None

    def write(self, chats: list[Chat]) -> Iterator[Written]:
        """Raises `RowError` or `TemplateFault` in the place of the chat that causes it."""
        if not self._child:
            self._start()
        self._send(list(map(_packed, chats)))
        try:
            replies = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            cause = self._cause_of_death()
            self.close()
            if len(chats) == 1:
                raise cause from None
            replies = (next(self.write([chat])) for chat in chats)  # to tell which it was
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            yield reply

    def _start(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._send((self._format, RENDER_SECONDS))

    def _send(self, request: tuple[ChatFormat, float] | list[bytes]) -> None:
        """First the format and the seconds that a chat may take, then lists of pickled chats."""
        with suppress(BrokenPipeError):  # reading tells why
            self._child.stdin.write(pickle.dumps(request))
            self._child.stdin.flush()

    def _cause_of_death(self) -> Exception:
        status = self._child.wait()
        if status == -signal.SIGPROF:
            return TemplateFault(f"it loops without end: one chat took over {RENDER_SECONDS:g} s.")
        if status in (OUT_OF_MEMORY, -signal.SIGSEGV, -signal.SIGABRT):
            return TemplateFault(GROWS)
        return ChildProcessError(f"the chat template's process ended with status {status}.")


def _packed(chat: Chat) -> bytes:
    try:
        return pickle.dumps(chat)
    except RecursionError:
        return pickle.dumps(RowError("the chat nests its values too deep."))


@contextmanager
def _timer(seconds: float) -> Iterator[None]:
    """The signal has no handler, so the kernel itself ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    limits = [MEMORY_BYTES, *resource.getrlimit(resource.RLIMIT_AS)]
    most = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
    with suppress(ValueError):  # macOS, where `skerry data` may run, takes no such limit
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    chat_format, seconds = pickle.load(requests)
    template = cache(partial(Template, chat_format, timer=partial(_timer, seconds)))
    while True:
        written: list[Written | Exception] = []
        for chat in map(pickle.loads, pickle.load(requests)):
            reply: Written | Exception
            try:
                reply = (
                    chat if isinstance(chat, RowError) else template(bool(chat.tools)).write(chat)
                )
            except (RowError, TemplateFault) as error:
                reply = error
            written.append(reply)
            if isinstance(reply, Exception):
                break
        replies.write(pickle.dumps(written))  # at once: each waking takes a core from the tokenizer
        replies.flush()


if __name__ == "__main__":
    try:
        _serve()
    except EOFError:
        pass
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
