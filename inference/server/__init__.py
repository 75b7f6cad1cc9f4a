"""`drafthead serve`: an HTTP server with OpenAI's chat and completion APIs in front of the engine."""
