"""A training script that knows nothing of wattshed: `python _job.py STEPS BATCH`."""

import sys

import torch
from _resnets import loss, resnet, sgd
from tqdm import trange


def main(steps: int, size: int) -> None:
    model = resnet("resnet50").cuda()
    optimizer = sgd(model.parameters())
    batch = torch.randn(size, 3, 224, 224, device="cuda"), torch.randint(10, (size,), device="cuda")
    for _ in trange(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(model, batch)
        value.backward()
        optimizer.step()
        value.item()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
