"""Serving an export with a real engine, and comparing its drafts with ours."""
