"""The target in a server: replies from any OpenAI-compatible one (`data.endpoint`), and features from vLLM."""
