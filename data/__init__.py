"""From a user's files, or the target's own prompts, to packed training samples with the target's replies."""
