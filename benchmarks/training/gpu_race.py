"""The race on a GPU: ResNet-32 on Fashion-MNIST, at batches of 16, with no setting tuned.

python -m benchmarks.training.gpu_race [--seed N] [--seconds 15]
"""

import argparse
from functools import partial

import torch
from torch import nn

from benchmarks.gpu._resnets import loss, resnet
from examples.train_fashion_mnist import load
from wattshed.train import race

BATCH, LEARNERS, TARGET = 16, 4, 0.91


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=15, help="the most for each trial")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def batches(split: str, size: int) -> list[tuple[torch.Tensor, ...]]:
        images, labels = (tensor.to(device) for tensor in load(split).tensors)
        parts = torch.randperm(len(labels), device=device).split(size)
        return [(images[part].repeat(1, 3, 1, 1), labels[part]) for part in parts]

    test = batches("t10k", 1000)

    def accuracy(model: nn.Module) -> float:
        right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        return float(right.float().mean())

    result = race(
        resnet("resnet32"),
        partial(torch.optim.SGD, lr=0.02, momentum=0.9),
        loss,
        batches("train", BATCH),
        evaluate=accuracy,
        target=TARGET,
        learners=LEARNERS,
        time_limit_s=arguments.seconds,
        evaluate_every=1200,
        moving_average=0.99,
        engine="graphs",
    )
    print(result)


if __name__ == "__main__":
    main()
