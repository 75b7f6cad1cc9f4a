"""Options that `eval` and `tune` share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from drafthead.runtime.errors import require

_LARGEST_BATCH = 1024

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
    words = re.split(r"[,;\s]+", text.strip(" ,;"))
    require(
        all(re.fullmatch(r"[0-9]{1,4}", word) and 1 <= int(word) <= _LARGEST_BATCH for word in words),
        f"{option} takes numbers from 1 to {_LARGEST_BATCH:,} with commas between, such as 1,16, not {text!r}.",
    )
    return sorted(set(map(int, words)))
