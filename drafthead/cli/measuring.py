"""Options that `eval` and `tune` share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from drafthead.runtime.errors import require

_MAX_BATCH_SIZE = 1024

Data = Annotated[
    list[str],
    Option(
        metavar="SOURCE...",
        help="One workload each: a file, a Hub data set, or mt_bench, humaneval, gsm8k, alpaca, cnn_dailymail or "
        "natural_questions.",
        show_default=False,
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="Where the reports go.", show_default=False)]
Limit = Annotated[int | None, Option(help="Take the first N rows of each source.")]
Turns = Annotated[int | None, Option(help="Take the first N turns of each row.")]
Replay = Annotated[
    str | None, Option(metavar="DIR", help="Record the target's replies here once, and replay them from then on.")
]


def parse_sizes(text: str, option: str) -> list[int]:
    """Read a list of batch sizes such as "1,16", and return them in ascending order."""
    words = re.split(r"[,;\s]+", text.strip(" ,;"))
    require(
        all(re.fullmatch(r"[0-9]{1,4}", word) and 1 <= int(word) <= _MAX_BATCH_SIZE for word in words),
        f"{option} takes numbers from 1 to {_MAX_BATCH_SIZE:,} with commas between, such as 1,16, not {text!r}.",
    )
    return sorted(set(map(int, words)))
