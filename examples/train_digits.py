"""Train a small network on scikit-learn's handwritten digits until it gets 95% right.

    python examples/train_digits.py
    torchrun --standalone --nproc-per-node 2 examples/train_digits.py

It needs the `train` and `examples` extras, takes a few seconds, and downloads nothing.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wattshed.train import Trainer


def main() -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    training, test = torch.randperm(len(labels)).split(1437)

    trainer = Trainer(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        learners=4,
    )

    def accuracy(model: nn.Module) -> float:
        guesses = model(images[test].to(trainer.device)).argmax(1).cpu()
        return int((guesses == labels[test]).sum()) / len(test)

    loader = DataLoader(TensorDataset(images[training], labels[training]), 8, shuffle=True)
    result = trainer.fit(loader, epochs=30, evaluate=accuracy, target=0.95)
    if trainer.rank == 0:
        print(f"{result.evaluations[-1].score:.1%} right after {result.epochs} epochs")


if __name__ == "__main__":
    main()
