"""What a launcher tells its processes through the environment. It can be asked before PyTorch is imported."""

import os


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
