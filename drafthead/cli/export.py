"""`drafthead export`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drafthead.formats.engines import ENGINES, TARGET_GGUF, find_engine
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.progress import say, warn

Head = Annotated[str, Argument(help="A head's folder, its run's folder, or a Hub id.", show_default=False)]
Target = Annotated[str | None, Option(help="A Hub id, a folder or a GGUF file; by default the head's own target.")]
_CHAIN = Option(help="Drafts per round; by default as in the run's report, or else 3 or a block head's whole block.")


def export(
    head: Head,
    engine_name: Annotated[str, Option("--format", help=f"{', '.join(ENGINES)}.", show_default=False)],
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.", show_default=False)],
    target: Target = None,
    chain: Annotated[int | None, _CHAIN] = None,
    dtype: Annotated[str, Option(help="auto (as stored) or float32.")] = "auto",
    target_gguf: Annotated[
        Path | None, Option(metavar="FILE", help="The target's GGUF, to name in the command or the Modelfile.")
    ] = None,
) -> None:
    """Write a head for a serving engine, read it back, and print the command that serves it."""
    process.start(sys.stdout)
    engine = find_engine(engine_name)
    require(dtype in ("auto", "float32"), f"--dtype must be auto or float32, not {dtype!r}.")
    import torch

    from drafthead.formats.export import Export
    from drafthead.formats.mtp_export import refuse_shipped
    from drafthead.publishing.measured import with_run_chain

    exporter = with_run_chain(Export.open(head, target, engine, chain, torch.float32 if dtype == "float32" else None))
    refuse_shipped(exporter)
    serving = exporter.serving(str(out.resolve()), str(target_gguf.resolve()) if target_gguf else None)
    files = exporter.write(out, serving)
    equal = "" if exporter.servable.is_approximated(engine) else " Read back, the export equals its source."
    say(f"Wrote {', '.join(path.name for path in files)} to {out}.{equal}")
    for warning in exporter.warnings():
        warn(warning)
    if not exporter.origin.is_found and exporter.origin.is_gguf:
        warn(f"The target was not found, so the command calls it {serving.target_gguf}. --target gives its path.")
    elif not exporter.origin.is_found:
        warn(f"The local target was not found. Put its path in place of {exporter.origin.name}, or give --target.")
    if engine.reads_gguf and serving.target_gguf == TARGET_GGUF:
        where = out / TARGET_GGUF if engine.settings_file else TARGET_GGUF
        say(f"The target must be at {where}, in any quantization: llama.cpp's convert_hf_to_gguf.py makes it.")
    say(f"\nServe it with:\n  {engine.command(serving)}")
    option = f"--engine {engine.name}" if engine.name in ("vllm", "llamacpp") else "--endpoint"
    say(f"Its speed there is not known. `drafthead eval {option}` measures it.")
