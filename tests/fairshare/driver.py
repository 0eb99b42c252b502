"""A scheduler with a clock and a memory of its decisions. Unless told, a owns 3 of 4 slots and b owns 1."""

from fairshare.scheduler import Scheduler
from fairshare.settings import Settings
from fairshare.tickets import Dispatch, Reclaim, Ticket


class Driver:
    def __init__(self, **settings):
        defaults = {"capacity": 4, "shares": {"a": 0.75, "b": 0.25}, "servers": {"gpu": 4}}
        self.now = 0.0
        self.scheduler = Scheduler(Settings(**defaults | settings), self.now)
        self.running, self.reclaimed, self.refused, self.causes = {}, [], {}, []

    def call(self, method, *arguments, **more):
        """Returns the tickets that it started."""
        decisions = getattr(self.scheduler, method)(*arguments, self.now, **more) or []
        for decision in decisions:
            if isinstance(decision, Dispatch):
                self.running[decision.ticket] = decision
            elif isinstance(decision, Reclaim):
                self.reclaimed.append(decision.ticket)
                self.causes.append(decision.cause)
            else:
                self.refused[decision.ticket] = decision.reason
        return [decision.ticket for decision in decisions if isinstance(decision, Dispatch)]

    def set_state(self, server, state):
        return self.call("reconfigure", self.scheduler.settings, states={server: state})

    def send(self, org, **fields):
        defaults = {"team": "lab", "person": "one", "servers": list(self.scheduler.settings.servers)}
        ticket = Ticket(org=org, **defaults | fields)
        self.call("submit", ticket)
        return ticket

    def flood(self, count, org, **fields):
        return [self.send(org, **fields) for _ in range(count)]

    def streams(self, count, org, pausable=True, **fields):
        """Those that start are in mid-answer."""
        tickets = self.flood(count, org, streams=True, resumable=pausable, **fields)
        for ticket in tickets:
            self.call("answer_began", ticket, pausable=pausable)
        return tickets

    def pause(self, ticket):
        ticket.paused = True
        return self.requeue(ticket)

    def finish(self, ticket):
        self.running.pop(ticket, None)
        return self.call("finish", ticket)

    def requeue(self, ticket):
        del self.running[ticket]
        return self.call("requeue", ticket)

    def turn_over(self):
        return self.finish(next(iter(self.running)))

    def wait(self, seconds):
        """Ticks only when asked to, so that a missing timer fails the test."""
        until = self.now + seconds
        while (due := self.scheduler.next_tick) is not None and due <= until:
            self.now = due
            self.call("tick")
        self.now = until

    def snapshot(self):
        return self.scheduler.snapshot(self.now)
