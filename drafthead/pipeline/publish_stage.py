"""The stage `publish`: to the Hub if the recipe names a repository, or else to a folder if it names an engine."""

from drafthead.formats.export import Export
from drafthead.formats.portability import check_method, check_output_layer, check_portable, vocabulary_warning
from drafthead.pipeline.head_stage import HeadStage
from drafthead.pipeline.setup import Setup
from drafthead.publishing.publish import Repository, publish
from drafthead.runtime.progress import say, warn


class PublishStage:
    def __init__(self, setup: Setup, head: HeadStage) -> None:
        """Refuses a head that the recipe's engine could not serve, whichever stages are to run."""
        self._setup, self._head, self._settings = setup, head, setup.recipe.publish
        if engine := self._settings.engine:
            check_method(engine, head.settings.type)
            if head.shape:
                check_portable(engine, head.settings, head.shape, setup.model_info.config.model_type)
                if head.is_imported:
                    check_output_layer(engine, head.initial(), setup.model_info)
                if warning := vocabulary_warning(engine, head.settings, head.shape):
                    warn(warning)

    def check_access(self) -> None:
        """On the leading process, before any long work."""
        if self._settings.repo_id:
            Repository(self._settings.repo_id, self._settings.public).open()

    def publish(self) -> None:
        """On the leading process."""
        head, engine = str(self._head.folder), self._settings.engine
        if self._settings.repo_id:
            publish(head, self._settings)
        elif engine and self._head.is_saved:
            out = self._setup.output / engine.name
            export = Export.open(head, self._setup.recipe.target, engine)
            serving = export.serving(str(out.resolve()))
            export.write(out, serving)
            say(f"Exported for {engine.title}. Serve it with:\n  {engine.command(serving)}")
