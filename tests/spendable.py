"""A costly fixture that a file's tests share, though some of them ruin it."""

from contextlib import ExitStack


class Spendable(ExitStack):
    """`make()` gives a context manager. After `close`, the next `get` enters a new one."""

    def __init__(self, make):
        super().__init__()
        self._make, self._made = make, []

    def get(self):
        if not self._made:
            self._made.append(self.enter_context(self._make()))
            self.callback(self._made.clear)
        return self._made[0]
