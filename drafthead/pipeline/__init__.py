"""`drafthead run`: the recipe, the stages of a run, and the manifest and lock of its output folder."""
