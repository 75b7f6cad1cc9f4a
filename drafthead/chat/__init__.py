"""Chat messages, and the target's chat template that turns them into tokens."""
