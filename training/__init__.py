"""The trainer, its loss, its optimizer and its checkpoints."""
