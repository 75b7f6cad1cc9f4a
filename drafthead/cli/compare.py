"""`drafthead compare`."""


def compare() -> None:
    raise NotImplementedError
