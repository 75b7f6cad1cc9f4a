"""Ctrl-C at a chosen training step."""

import os
import signal

from drafthead.training.trainer import Trainer


def interrupt_at(monkeypatch, step):
    original = Trainer._step

    def interrupted(self, batch, number, rate):
        if number == step:
            os.kill(os.getpid(), signal.SIGINT)
        return original(self, batch, number, rate)

    monkeypatch.setattr(Trainer, "_step", interrupted)
