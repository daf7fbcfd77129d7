import gzip
import sys

import pytest

from examples import train_digits, train_fashion_mnist


def test_the_digits_example_reaches_its_target(capsys):
    train_digits.main()
    assert float(capsys.readouterr().out.partition("%")[0]) >= 95


def test_the_fashion_example_trains_on_files_in_the_idx_format(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train_fashion_mnist, "FOLDER", tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_fashion_mnist.py", "--epochs", "1"])
    with pytest.raises(SystemExit, match="Install dataset-fashion-mnist"):
        train_fashion_mnist.main()
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16 + 64 * 784))
        )
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8 + 64)))
    train_fashion_mnist.main()
    assert "epoch 1/1: loss" in capsys.readouterr().err
