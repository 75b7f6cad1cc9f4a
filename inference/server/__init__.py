"""`drafthead serve`: OpenAI's completion APIs over the engine."""
