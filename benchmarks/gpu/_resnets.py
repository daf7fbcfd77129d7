"""The networks that the GPU benchmarks train, with their loss and optimizer."""

from functools import partial

import torch
from torch import Tensor, nn

sgd = partial(torch.optim.SGD, lr=0.001, momentum=0.9)


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [*conv(inputs, width, 1), nn.ReLU(), *conv(width, width, 3, stride)]
            self.body = nn.Sequential(*layers, nn.ReLU(), *conv(width, self.outputs, 1))
        else:
            layers = conv(inputs, width, 3, stride)
            self.body = nn.Sequential(*layers, nn.ReLU(), *conv(width, width, 3))
        keeps_shape = stride == 1 and inputs == self.outputs
        self.skip = nn.Sequential(*([] if keeps_shape else conv(inputs, self.outputs, 1, stride)))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet(name: str) -> nn.Module:
    """ResNet-32 for CIFAR-10, or ResNet-50 for ImageNet."""
    if name == "resnet32":
        width, depths, classes, layers = 16, (5, 5, 5), 10, [*conv(3, 16, 3), nn.ReLU()]
    else:
        width, depths, classes = 64, (3, 4, 6, 3), 1000
        layers = [*conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, depth in enumerate(depths):
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            layers.append(Residual(inputs, width << stage, stride, bottleneck=name == "resnet50"))
            inputs = layers[-1].outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
