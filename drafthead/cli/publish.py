"""`drafthead publish`."""


def publish() -> None:
    raise NotImplementedError
