"""Measure a drafter's acceptance and speed on each workload, tune its trees, and compare reports."""
