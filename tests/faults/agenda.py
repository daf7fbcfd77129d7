"""Virtual time. It never jumps: each host's clock is this plus an offset."""

from heapq import heappop, heappush
from itertools import count


class Agenda:
    def __init__(self):
        self.now_s = 0.0
        self._entries = []
        self._tickets = count()

    def after(self, delay_s, happen, *arguments):
        self.at(self.now_s + delay_s, happen, *arguments)

    def at(self, at_s, happen, *arguments):
        heappush(self._entries, (at_s, next(self._tickets), happen, arguments))

    def until(self, end_s):
        """Each entry in turn, with the time moved on to it."""
        while self._entries and self._entries[0][0] <= end_s:
            self.now_s, _, happen, arguments = heappop(self._entries)
            yield happen, arguments
