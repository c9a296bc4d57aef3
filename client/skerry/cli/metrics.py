"""`skerry metrics`."""


def metrics() -> None:
    raise NotImplementedError
