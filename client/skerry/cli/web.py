"""`skerry web`."""


def web() -> None:
    raise NotImplementedError
