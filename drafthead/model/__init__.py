"""The frozen target: its backends, its chat template, the KV cache and the draft tree."""
