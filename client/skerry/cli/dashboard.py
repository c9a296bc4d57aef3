"""`skerry dashboard`."""


def dashboard() -> None:
    raise NotImplementedError
