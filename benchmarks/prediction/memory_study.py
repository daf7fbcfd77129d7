"""Peak memory, with each family held out in turn."""

from collections.abc import Sequence

import numpy as np

from benchmarks.prediction import fit_memory, gpumemnet, vision
from benchmarks.prediction.labels import Label
from wattshed.predict.memory import footprint_of


class MemoryStudy:
    """`ratios` is the measurement over the held-out prediction. `model` is fitted to everything."""

    def __init__(self, collected: Sequence[Label] = ()) -> None:
        measured = (one for one in collected if one.memory_bytes)
        self.labels = [*vision.schedtune(), *gpumemnet.cnns(), *gpumemnet.mlps(), *measured]
        self.tables = np.array([one.table for one in self.labels])
        self.families = np.array([one.family for one in self.labels])
        # The context is nearly all of an MLP's memory, so they would make the range too narrow.
        self.telling = self.tables != gpumemnet.MLPS
        runs = [(one, footprint_of(one.graph)) for one in self.labels]
        crashes = [(one, footprint_of(one.graph)) for one in gpumemnet.crashes()]
        self.model = fit_memory.fit(runs, crashes)

        self.ratios = np.zeros(len(runs))
        self.said_to_fit = np.zeros(len(runs), dtype=bool)
        self.crashes_foreseen: list[bool] = []
        for family in np.unique(self.families):
            model = fit_memory.fit(
                *([run for run in group if run[0].family != family] for group in (runs, crashes))
            )
            for row in np.flatnonzero(self.families == family):
                label, footprint = runs[row]
                self.ratios[row] = label.memory_bytes / model.peak_bytes(footprint, label.gpu)
                self.said_to_fit[row] = fit_memory.fits(model, runs[row])
            own = (crash for crash in crashes if crash[0].family == family)
            self.crashes_foreseen += [not fit_memory.fits(model, crash) for crash in own]
