"""A head measured inside the user's own serving engine, over HTTP."""
