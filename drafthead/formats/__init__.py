"""Head checkpoints in and out."""
