"""Acceptance and speed, measured per workload."""
