"""Names and seeds that follow from content, so that they are the same on every run and machine."""

import hashlib
import json


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one purpose, such as (run seed, "reply", prompt id)."""
    return int(digest(*parts), 16) >> 1
