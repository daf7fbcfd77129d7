"""The shipped predictor against labels that it has never seen.

python -m benchmarks.prediction.check labels.json      # from gpu/predict_labels.py or on_gpu.py
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.prediction.collected import documents_in
from wattshed.predict import predict
from wattshed.report.table import render_table

# Each figure, its range, and the heading and factor that it is shown with.
FIGURES = (
    ("step_s", "step_range_s", "ms", 1e3),
    ("energy_j", "energy_range_j", "J", 1),
    ("memory_bytes", "memory_range_bytes", "GiB", 2**-30),
    ("occupancy", "occupancy_range", "occupancy, %", 100),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("labels", type=Path)
    rows = []
    errors: dict[str, list[tuple[float, bool]]] = {key: [] for key, *_ in FIGURES}
    for document in documents_in(json.loads(parser.parse_args().labels.read_text())):
        for label in document["labels"]:
            step = {key: label[key] for key in ("batch", "precision", "train")}
            (guess,) = predict(label["model"], label["input"], document["gpu"], **step).predictions
            rows.append([label["model"], *map(str, step.values()), str(guess.launch_bound)])
            for key, range_key, _, factor in FIGURES:
                real, guessed = label[key], getattr(guess, key)
                rows[-1].append(f"{guessed * factor:.3g} / {real * factor:.3g}" if real else "-")
                if real:
                    low, high = getattr(guess, range_key)
                    error = abs(guessed - real) / (1 if key == "occupancy" else real)
                    errors[key].append((error, low <= real <= high))
    header = ["model", "batch", "precision", "train", "launch-bound"]
    print("Predicted / measured")
    print(render_table([*header, *(heading for _, _, heading, _ in FIGURES)], rows))
    for key, pairs in errors.items():
        if pairs:
            sizes, inside = zip(*pairs, strict=True)
            unit = " points" if key == "occupancy" else "%"
            print(f"{key}: {100 * fmean(sizes):.1f}{unit}, {sum(inside)} of {len(pairs)} in range")


if __name__ == "__main__":
    main()
