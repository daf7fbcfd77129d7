"""Prints the name and memory of each GPU in this machine, as JSON.

It is a program of its own because the probe forks, which is not safe once torch has threads.
"""

import json
from contextlib import closing

from wattshed.hardware.probe import Probe

if __name__ == "__main__":
    with closing(Probe()) as probe:
        cards = [card for board in probe.survey().boards for card in board.gpus or ()]
    print(json.dumps({card.name: card.memory_bytes for card in cards}))
