"""The `publish` section of a recipe."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishSettings:
    repo_id: str | None = None
