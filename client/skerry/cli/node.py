"""`skerry node`."""


def node() -> None:
    raise NotImplementedError
