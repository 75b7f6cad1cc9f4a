"""The stage `publish`."""

from drafthead.pipeline.head_stage import HeadStage
from drafthead.pipeline.setup import Setup


class PublishStage:
    def __init__(self, setup: Setup, head: HeadStage) -> None:
        self._setup, self._head = setup, head

    def check_access(self) -> None:
        """On the leading process, before any long work, if `publish` is among the stages."""

    def publish(self) -> None:
        """On the leading process."""
