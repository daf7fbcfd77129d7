"""The jobs of Gavel's throughput table, rebuilt as shapes for `wattshed.predict`.

Sizes are the defaults of Gavel's training scripts (stanford-futuredata/gavel, workloads/pytorch),
and layers follow each model's paper. Sizes that come from a data set are assumed. A3C is absent:
its step is four processes that play Atari games, and no one graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wattshed.predict.graph import Optimizer

WIKITEXT_2_WORDS = 33_278
MOVIELENS_ITEMS = 20_108
MULTI30K_WORDS = 5_000
MULTI30K_PADDED_LENGTH = 30


class Recipe(NamedTuple):
    build: Callable[[], nn.Module]
    sample: str
    optimizer: Optimizer


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def resnet(stem: list[nn.Module], depths: list[int], bottleneck: bool, classes: int) -> nn.Module:
    layers, inputs = list(stem), 64
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        outputs = 4 * width if bottleneck else width
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            if bottleneck:
                body = [normed(inputs, width, 1), nn.ReLU(), normed(width, width, 3, stride)]
            else:
                body = [normed(inputs, width, 3, stride)]
            body += [nn.ReLU(), normed(width, outputs, 1 if bottleneck else 3)]
            shortcut = normed(inputs, outputs, 1, stride) if inputs != outputs else None
            layers += [Residual(nn.Sequential(*body), shortcut), nn.ReLU()]
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def resnet_18_for_cifar() -> nn.Module:
    return resnet([normed(3, 64, 3), nn.ReLU()], [2, 2, 2, 2], bottleneck=False, classes=10)


def resnet_50() -> nn.Module:
    stem = [normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return resnet(stem, [3, 4, 6, 3], bottleneck=True, classes=1000)


class Translator(nn.Module):
    """The base Transformer, whose output layer shares the target's embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.source, self.target = (nn.Embedding(MULTI30K_WORDS, 512) for _ in range(2))
        self.layers = nn.Transformer(512, 8, 6, 6, 2048, batch_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        hidden = self.layers(self.source(source), self.target(target))
        return functional.linear(hidden, self.target.weight).flatten(0, 1)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(WIKITEXT_2_WORDS, 200), nn.Dropout(0.2))
        self.lstm = nn.LSTM(200, 200, 2, dropout=0.2, batch_first=True)
        self.decode = nn.Sequential(nn.Dropout(0.2), nn.Linear(200, WIKITEXT_2_WORDS))

    def forward(self, words: Tensor) -> Tensor:
        return self.decode(self.lstm(self.embed(words))[0]).flatten(0, 1)


class Recommender(nn.Module):
    """A denoising autoencoder over every item. Gavel's leaves out those that a batch lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Dropout(0.5), nn.Linear(MOVIELENS_ITEMS, 200), nn.Tanh())
        self.decode = nn.Linear(200, MOVIELENS_ITEMS)

    def forward(self, watched: Tensor) -> Tensor:
        scores = self.decode(self.encode(functional.normalize(watched)))
        return functional.binary_cross_entropy_with_logits(scores, watched)


def generator() -> nn.Module:
    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2)
        return [convolution, nn.InstanceNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *layer(3, 64, size=7),
        *layer(64, 128, stride=2),
        *layer(128, 256, stride=2),
        *(Residual(nn.Sequential(*layer(256, 256), *layer(256, 256)[:-1])) for _ in range(9)),
        nn.Upsample(scale_factor=2),
        *layer(256, 128),
        nn.Upsample(scale_factor=2),
        *layer(128, 64),
        nn.Conv2d(64, 3, 7, padding=3),
        nn.Tanh(),
    )


def discriminator() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2)]
    for width in (128, 256, 512):
        convolution = nn.Conv2d(width // 2, width, 4, 2, 1)
        layers += [convolution, nn.InstanceNorm2d(width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(512, 1, 4, padding=1))


class CycleGan(nn.Module):
    """The losses of both generators and both discriminators, as one step."""

    def __init__(self) -> None:
        super().__init__()
        self.generators = nn.ModuleList(generator() for _ in range(2))
        self.judges = nn.ModuleList(discriminator() for _ in range(2))

    def forward(self, *images: Tensor) -> Tensor:
        losses = []
        for side, judge in enumerate(self.judges):
            there, back = self.generators[side], self.generators[1 - side]
            source, real = images[side], images[1 - side]
            fake = there(source)
            losses += [
                functional.l1_loss(there(real), real),
                functional.l1_loss(back(fake), source),
            ]
            for image, wanted in ((fake, 1), (real, 1), (fake.detach(), 0)):
                losses.append((judge(image) - wanted).square().mean())
        return torch.stack(losses).sum()


SENTENCE = f"{MULTI30K_PADDED_LENGTH}:int64"
RECIPES = {
    "ResNet-18": Recipe(resnet_18_for_cifar, "3x32x32", "sgd"),
    "ResNet-50": Recipe(resnet_50, "3x224x224", "sgd"),
    "Transformer": Recipe(Translator, f"{SENTENCE},{SENTENCE}", "adam"),
    "LM": Recipe(LanguageModel, "35:int64", "sgd"),
    "Recommendation": Recipe(Recommender, f"{MOVIELENS_ITEMS}:float", "adam"),
    "CycleGAN": Recipe(CycleGan, "3x256x256,3x256x256", "adam"),
}
