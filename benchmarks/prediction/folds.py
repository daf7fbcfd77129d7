"""Which labels are held out together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.prediction import kernels, language
from benchmarks.prediction.labels import Label

FOLDS = 5
# Settings were chosen on these families, so they are always trained on and never scored.
DEVELOPMENT = FOLDS
ALWAYS_TRAINED = -1
DEVELOPMENT_SHAPE = "gradual"  # Likewise, of GPUMemNet's seven shapes of CNN.
# Products that are held out together, one of each kind in a fold.
GPU_FOLDS = (
    ("3090", "v100", "titanxp", "a40"),
    ("4090", "a100", "p4", "titanv"),
    ("5090", "t4", "1080ti", "a10"),
    ("pro6000maxq", "h100", "p100", "2080ti", "titanrtx"),
)


def family_folds(labels: Sequence[Label]) -> np.ndarray:
    """Each label's fold. The largest family left goes to the smallest fold so far."""
    sizes = Counter(one.family for one in labels if one.table.startswith(("timm", "energy")))
    fold_of = {kernels.FAMILY: ALWAYS_TRAINED, language.FAMILY: 0}
    totals = [0] * (FOLDS + 1)
    for family in sorted(sizes, key=lambda family: (-sizes[family], family)):
        fold_of[family] = totals.index(min(totals))
        totals[fold_of[family]] += sizes[family]
    return np.array([fold_of.get(one.family, 1) for one in labels])


def gpu_folds(labels: Sequence[Label]) -> np.ndarray:
    """A GPU that no table here has is in the first fold."""
    fold_of = {product: fold for fold, products in enumerate(GPU_FOLDS) for product in products}
    return np.array([fold_of.get(one.gpu.product, 0) for one in labels])
