"""Samples a second of the trainer beside a plain PyTorch loop, on ResNet-32 and ResNet-50.

    python benchmarks/gpu/training.py [--cpu]

Both sides train on the same random batches, already on the device, with the same optimizer.
`--cpu` runs one small case of each network, only to show that the script works.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from wattshed.train import Trainer

# The network, its batch and the learners, with the most telling first in case time runs out.
CASES = [
    ("resnet32", 16, 4),
    ("resnet50", 16, 2),
    ("resnet32", 16, 8),
    ("resnet32", 16, 1),
    ("resnet32", 4, 8),
    ("resnet50", 4, 4),
]
CPU_CASES = [("resnet32", 2, 2), ("resnet50", 2, 1)]
LAST_START_S = 80
TIMED_S = 1.5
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


def rounds_per_s(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for _ in range(3):
        work()
    wait()
    start, rounds = time.perf_counter(), 0
    while time.perf_counter() - start < TIMED_S:
        work()
        rounds += 1
    wait()
    return rounds / (time.perf_counter() - start)


def compare(name: str, batch: int, learners: int, device: str) -> dict[str, object]:
    side = 32 if name == "resnet32" or device == "cpu" else 224
    images = torch.randn(learners, batch, 3, side, side, device=device)
    batches = [(each, torch.randint(10, (batch,), device=device)) for each in images]
    model = resnet(name).to(device)
    optimizer = sgd(model.parameters())

    def plain() -> None:
        for each in batches:
            optimizer.zero_grad()
            loss(model, each).backward()
            optimizer.step()

    theirs = rounds_per_s(plain, device) * batch * learners
    trainer = Trainer(resnet(name), sgd, loss, learners=learners, device=device, quiet=True)
    ours = rounds_per_s(partial(trainer.step, batches), device) * batch * learners
    return {
        "plain_samples_per_s": round(theirs, 1),
        "trainer_samples_per_s": round(ours, 1),
        "ratio": round(ours / theirs, 2),
        "engine": trainer.engine,
        "notes": trainer.notes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="ResNets beside a plain PyTorch loop.")
    parser.add_argument("--cpu", action="store_true")
    device = "cpu" if parser.parse_args().cpu else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print(json.dumps({"skipped": "PyTorch sees no CUDA GPU"}))
        return
    start, results = time.monotonic(), []
    for name, batch, learners in CASES if device == "cuda" else CPU_CASES:
        result: dict[str, object] = {"skipped": "out of time"}
        if time.monotonic() - start < LAST_START_S:
            try:
                result = compare(name, batch, learners, device)
            except torch.OutOfMemoryError:
                result = {"skipped": "out of memory"}
        results.append({"model": name, "batch": batch, "learners": learners} | result)
    where = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    print(json.dumps({"device": where, "torch": torch.__version__, "cases": results}))


if __name__ == "__main__":
    main()
