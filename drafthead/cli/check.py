"""`drafthead check`."""


def check() -> None:
    raise NotImplementedError
