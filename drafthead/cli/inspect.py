"""`drafthead inspect`."""


def inspect() -> None:
    raise NotImplementedError
