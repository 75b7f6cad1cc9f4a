"""`drafthead eval --engine` and `--endpoint`: measuring a head inside the user's own serving engine, over HTTP."""
