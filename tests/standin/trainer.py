"""Plays a training job that draws its card's limit, and slows down as a real one does.

python trainer.py SECONDS     # of work, at the 200 W that its card is found at
"""

import os
import sys
import time
from itertools import pairwise

from nvml import AT_LIMIT, my_card

SPEEDS = {100: 0.50, 125: 0.72, 150: 0.88, 175: 0.95, 200: 0.98}
STEPS_PER_S = 50


def speed_at(limit_w):
    (low_w, low), (high_w, high) = next(p for p in pairwise(SPEEDS.items()) if limit_w <= p[1][0])
    return (low + (high - low) * (limit_w - low_w) / (high_w - low_w)) / SPEEDS[200]


def train(seconds):
    card, total = my_card(), round(seconds * STEPS_PER_S)
    idle_w, card.draw_w = card.draw_w, AT_LIMIT
    card.add_process(os.getpid())
    done, last_s = 0.0, time.monotonic()
    while done < total:
        speed = speed_at(card.limit_w)
        time.sleep(0.02)
        now_s = time.monotonic()
        done, last_s = done + speed * STEPS_PER_S * (now_s - last_s), now_s
        count = min(int(done), total)
        bar = f"{count * 100 // total:3}%|#| {count}/{total} [00:01<00:01, {STEPS_PER_S}it/s]"
        print(f"\rtrain: {bar}", end="", flush=True)
    card.draw_w = idle_w


if __name__ == "__main__":
    train(float(sys.argv[1]))
