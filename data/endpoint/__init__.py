"""Generating the training replies on an OpenAI-compatible server (`data.endpoint`) instead of locally."""
