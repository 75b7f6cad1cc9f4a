"""`drafthead serve`."""


def serve() -> None:
    raise NotImplementedError
