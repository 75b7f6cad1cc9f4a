"""`drafthead tune`."""


def tune() -> None:
    raise NotImplementedError
