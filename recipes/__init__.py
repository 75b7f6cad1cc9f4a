"""Bundled recipes, shipped as package data."""
