"""A training script with every kind of state, for tests that kill it.

`python -m tests.train.job FOLDER SIGNAL` sends SIGNAL to its process group in its second epoch,
unless it has resumed. With "wait" for a signal, it writes its parent's id to FOLDER/waiting, and
waits there for one. It leaves its result in FOLDER/result.pt.
"""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.train.toys import adam, batches, mlp, trainer


class Augmented(Dataset):
    def __init__(self):
        self._inputs, self._labels = batches(1, size=58)[0]

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        noise = torch.randn(6) + np.random.randn() + random.random()
        return self._inputs[index] + 0.1 * noise, self._labels[index]


def train(folder, interrupt=lambda batch: None, *, workers=0, **options):
    def rate(batch):
        interrupt(batch)
        return 1.0 if batch < 27 else 0.1

    random.seed(0)
    np.random.seed(0)
    defaults = {
        "engine": "vectorised",
        "period": 3,
        "central_momentum": 0.5,
        "moving_average": 0.9,
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, rate),
        "scheduler_unit": "batch",
    }
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.2))
    each = trainer(model, adam, checkpoint=folder, **defaults | options)
    result = each.fit(DataLoader(Augmented(), 4, shuffle=True, num_workers=workers), 3)
    return each, result


if __name__ == "__main__":
    folder, blow = sys.argv[1:]
    is_resumed = Path(folder, "checkpoint.pt").exists()

    def interrupt(batch):
        if is_resumed or batch != 19:
            return
        if blow != "wait":
            os.killpg(0, signal.Signals[blow])
            return
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        Path(folder, "waiting").write_text(f"{os.getppid()}\n")
        while os.read(signals, 1)[0] != signal.SIGTERM:
            pass

    finished, _ = train(folder, interrupt, workers=1)
    torch.save(finished.state_dict(), Path(folder, "result.pt"))
