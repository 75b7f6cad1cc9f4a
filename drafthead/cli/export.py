"""`drafthead export`."""


def export() -> None:
    raise NotImplementedError
