"""Trains a head by distillation from the target: batches, loss, optimizer, DDP and ZeRO, checkpoints, validation."""
