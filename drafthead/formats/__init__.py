"""Heads on disk: in drafthead's own layout, imported from other projects, and exported for serving engines."""
