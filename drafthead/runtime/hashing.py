"""Names and seeds that follow from content, so that they are the same on every run and machine."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one purpose, such as (run seed, "reply", prompt id)."""
    return int(digest(*parts), 16) >> 1
