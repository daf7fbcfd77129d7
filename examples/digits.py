"""Train a small network on scikit-learn's handwritten digits.

This is an ordinary script. It knows nothing of wattshed, which reads its progress from the bar.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from tqdm import trange

SIDE = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[128], help="hidden widths")
    parser.add_argument("--epochs", type=int, default=500)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def jittered(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each image moved by up to a pixel and speckled, so that no two epochs are alike."""
    padded = np.pad(images.reshape(-1, SIDE, SIDE), ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (SIDE, SIDE), axis=(1, 2))
    rows, columns = random.choice(3, size=(2, len(images)), p=[0.15, 0.7, 0.15])
    moved = windows[np.arange(len(images)), rows, columns].reshape(images.shape)
    return moved + random.normal(0, 0.1, images.shape)


def main() -> None:
    arguments = parse_arguments()
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.2, random_state=0, stratify=labels
    )
    random = np.random.default_rng(arguments.seed)
    model = MLPClassifier(
        arguments.layers, learning_rate_init=arguments.lr, random_state=arguments.seed
    )
    classes = np.unique(labels)
    with trange(arguments.epochs, desc="training", unit="epoch") as bar:
        for _ in bar:
            model.partial_fit(jittered(train_images, random), train_labels, classes=classes)
            bar.set_postfix(loss=f"{model.loss_:.3f}", refresh=False)
    print(f"test accuracy: {model.score(test_images, test_labels):.1%}")


if __name__ == "__main__":
    main()
