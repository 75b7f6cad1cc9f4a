"""Drafters: everything that can propose a tree."""
