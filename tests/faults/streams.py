"""A model of the stream between the head and a member. Messages take the real wire format."""

import msgspec

from wattshed.cluster import wire


class Stream:
    """Messages arrive in order. Once it is cut, each direction loses all from some message on."""

    def __init__(self, world, daemon, host):
        self.world, self.daemon, self.host = world, daemon, host
        self.is_cut = False
        self._arrives_s = {"up": 0.0, "down": 0.0}
        self._ends_s = dict.fromkeys(self._arrives_s, float("inf"))
        host.join(self._report)

    def carry_out(self, instruction):
        self._send("down", self._obey, wire.Instruct(instruction, {}))

    def cut(self):
        """Each end finds out in its own time: at once, or after the silence."""
        if not self.is_cut:
            self.is_cut, chance, agenda = True, self.world.chance, self.world.agenda
            for way in self._ends_s:
                self._ends_s[way] = agenda.now_s + self.world.latency_s()
            member_s, head_s = (chance.choice([0.01, wire.SILENCE_S]) for _ in range(2))
            agenda.at(self._ends_s["down"] + member_s, self._hang_up)
            agenda.at(self._ends_s["up"] + head_s, self.daemon.stream_ended, self)

    def _report(self, event):
        self._send("up", self._hear, event)

    def _send(self, way, receive, message):
        if not self.is_cut:
            at_s = max(self._arrives_s[way], self.world.agenda.now_s + self.world.latency_s())
            self._arrives_s[way] = at_s
            self.world.agenda.at(at_s, self._arrive, way, receive, msgspec.msgpack.encode(message))

    def _arrive(self, way, receive, body):
        if self.world.agenda.now_s <= self._ends_s[way]:
            receive(body)
        else:
            self.world.seen["message lost"] += 1

    def _obey(self, body):
        if self.host.report == self._report:
            self.host.carry_out(wire.FROM_HEAD.decode(body).instruction)

    def _hear(self, body):
        if self.world.streams.get(self.host.name) is self:
            self.daemon.hear(self, wire.FROM_MEMBER.decode(body))

    def _hang_up(self):
        if self.host.report == self._report:
            self.host.let_go()
