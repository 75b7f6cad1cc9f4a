"""`POST /v1/drafter/reload`: swap in the head that a run folder now holds, while the server goes on serving."""

import gc
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from drafthead.formats.head import CONFIG, changed_weights, recorded_files
from drafthead.formats.stored import StoredHead, open_stored
from drafthead.inference.drafters import BUILT_IN_DRAFTERS
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.server.protocol import ApiError, Json
from drafthead.inference.server.worker import EngineWorker
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.memory import release_freed_memory
from drafthead.runtime.progress import say, warn


def head_of(run: Path) -> Path:
    """A run keeps its newest head here, and moves earlier ones aside."""
    return run.absolute() / "head"


class HeadReloader:
    """The new head takes the place of the stored drafters. Built-in ones, such as `suffix`, stay merged with it."""

    def __init__(self, run: Path, names: Sequence[str], serving: DrafterChoice, share_replies: bool) -> None:
        self._folder, self._share_replies = head_of(run), share_replies
        kept = (name if name in BUILT_IN_DRAFTERS else str(self._folder) for name in names)
        self._names, self._serving = list(dict.fromkeys(kept)), serving.description

    def reload(self, worker: EngineWorker) -> Future[Json]:
        """Call it again only when the result is there.

        The files are read in a thread that then ends. One that stayed would keep a second pool of OpenMP threads,
        which slows the engine's.
        """
        executor = ThreadPoolExecutor(1, "reload")
        result = executor.submit(self._reload, worker)
        executor.submit(release_freed_memory)  # each reload would otherwise leave a head's worth in another arena
        executor.shutdown(wait=False)
        return result

    def _reload(self, worker: EngineWorker) -> Json:
        engine = worker.engine
        try:
            stored = open_stored(str(self._folder))
            if not isinstance(stored, StoredHead):
                raise InputError(f"{self._folder} holds no head.")
            is_as_saved = not stored.metadata or recorded_files(stored.config, [CONFIG])
            require(is_as_saved, f"{self._folder / CONFIG} was changed after the run had saved it.")
            choice = DrafterChoice(self._names, engine.target.model_info)
            # This comes after the weights were read, since the run may have replaced them meanwhile.
            changed = changed_weights(self._folder, stored.metadata)
            require(not changed, f"{changed} is not the file that its config.json lists.")
            if is_new := choice.description != self._serving:

                def swap() -> None:  # another thread must not use a GPU while the engine captures a graph
                    engine.replace_drafter(choice.build(engine.target, share_replies=self._share_replies))
                    gc.collect()  # any cycle would keep the earlier head's weights until a rare full collection

                worker.between_steps(swap).result()
        except (InputError, OSError) as error:
            warn(f"The head was not reloaded, and the earlier one goes on serving. {first_line(error)}.")
            # The reason names folders of this machine, so only the log gets it.
            message = "The run's head is missing, unfinished or does not fit, and the earlier one goes on serving."
            raise ApiError(409, f"{message} The server's log says why.", code="head_unusable") from error
        if is_new:
            self._serving = choice.description
            worker.metrics.reloads.inc()
            say(f"Now drafting with the new head in {self._folder}.")
        training = stored.metadata.get("training") or {}
        figures = {name: training.get(name) for name in ("initial_acceptance", "held_out_acceptance")}
        return {"reloaded": is_new, "drafter": self._serving, **figures}
