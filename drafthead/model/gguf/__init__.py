"""Targets in llama.cpp's GGUF format: finding the file, and reading its configuration, tokenizer and weights."""
