"""The recipe and the stages of a run."""
