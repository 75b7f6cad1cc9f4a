"""Errors, files, progress and seeds: what every other package leans on."""
