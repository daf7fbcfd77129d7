"""Train a LeNet on Fashion-MNIST with eight learners, or race the ways of training it.

    sudo apt install dataset-fashion-mnist
    python examples/train_fashion_mnist.py
    torchrun --standalone --nproc-per-node 2 examples/train_fashion_mnist.py --learners 4
    wattshed submit --restartable -- python examples/train_fashion_mnist.py --checkpoint runs/a
    python examples/train_fashion_mnist.py --race race.html

The data are by Xiao, Rasul and Vollgraf (Zalando Research).
"""

import argparse
import gzip
import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from wattshed.train import Trainer, race

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(split: str) -> TensorDataset:
    """The "train" or "t10k" images, scaled to about zero mean and unit variance."""
    images = _read(f"{split}-images-idx3-ubyte.gz", header_bytes=16).view(-1, 1, 28, 28)
    labels = _read(f"{split}-labels-idx1-ubyte.gz", header_bytes=8)
    return TensorDataset((images / 255 - 0.286) / 0.353, labels.long())


def _read(name: str, header_bytes: int) -> Tensor:
    path = FOLDER / name
    if not path.exists():
        sys.exit(f"{path} is missing. Install dataset-fashion-mnist, or set FASHION_MNIST.")
    data = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    )


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def accuracy(model: nn.Module, data: TensorDataset) -> float:
    device = next(model.parameters()).device
    images, labels = data.tensors
    guesses = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(250)])
    return int((guesses == labels).sum()) / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a LeNet on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learners", type=int, default=8, help="on each device")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--race", metavar="PAGE.html", help="compare the rules instead")
    options = parser.parse_args()

    torch.manual_seed(0)
    loader = DataLoader(load("train"), batch_size=4, shuffle=True)
    evaluate = partial(accuracy, data=load("t10k"))
    sgd = partial(torch.optim.SGD, lr=0.005, momentum=0.9)
    common = {"learners": options.learners, "moving_average": 0.9995}
    if options.race:
        result = race(lenet(), sgd, loss, loader, evaluate=evaluate, target=0.82, **common)
        print(result)
        result.save_html(options.race)
    else:
        trainer = Trainer(lenet(), sgd, loss, checkpoint=options.checkpoint, **common)
        trainer.fit(loader, options.epochs, evaluate=evaluate)


if __name__ == "__main__":
    main()
