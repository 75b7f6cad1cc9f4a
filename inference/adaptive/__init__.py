"""Speculation that follows the load: as much of it as pays, down to none."""
