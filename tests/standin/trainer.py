"""Plays a training job that draws its card's limit, and slows down as a real one does.

python trainer.py SECONDS [SHARED]

SECONDS is its work at the 200 W that its card is found at. It runs at SHARED of its speed while
another process on its card is running.
"""

import os
import sys
import time
from contextlib import suppress
from itertools import pairwise

from nvml import AT_LIMIT, my_card

SPEEDS = {100: 0.50, 125: 0.72, 150: 0.88, 175: 0.95, 200: 0.98}
STEPS_PER_S = 50


def speed_at(limit_w):
    (low_w, low), (high_w, high) = next(p for p in pairwise(SPEEDS.items()) if limit_w <= p[1][0])
    return (low + (high - low) * (limit_w - low_w) / (high_w - low_w)) / SPEEDS[200]


def has_company(card):
    for process in card.processes[: card.process_count]:
        with suppress(OSError), open(f"/proc/{process.pid}/stat") as stat:
            if process.pid != os.getpid() and stat.read().rpartition(")")[2].split()[0] in "RSD":
                return True
    return False


def train(seconds, shared=1.0):
    card, total = my_card(), round(seconds * STEPS_PER_S)
    idle_w, card.draw_w = card.draw_w, AT_LIMIT
    card.add_process(os.getpid())
    done, last_s = 0.0, time.monotonic()
    while done < total:
        speed = speed_at(card.limit_w) * (shared if has_company(card) else 1.0)
        time.sleep(0.02)
        now_s = time.monotonic()
        done, last_s = done + speed * STEPS_PER_S * min(now_s - last_s, 0.5), now_s
        count = min(int(done), total)
        bar = f"{count * 100 // total:3}%|#| {count}/{total} [00:01<00:01, {STEPS_PER_S}it/s]"
        print(f"\rtrain: {bar}", end="", flush=True)
    card.draw_w = idle_w


if __name__ == "__main__":
    train(*map(float, sys.argv[1:]))
