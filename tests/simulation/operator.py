"""A world in which an operator discards, dead-letters, retries and pauses, beside the workers."""

from tests.simulation.world import World, has_committed
from thresher.core.policy.state import Kind
from thresher.stores.admin import pausing

STATES = ("waiting", "running", "retrying", "scheduled", "deferred")


class OperatedWorld(World):
    """The checks of `World` hold as before: nothing is lost, settled twice, reordered or stuck."""

    LEDGER = (*World.LEDGER, "paused")

    def __init__(self, seed):
        super().__init__(seed)
        self.paused = set()  # tenants, and None for the whole handler

    def work(self):
        if self.random.random() < 0.12:
            self.clock.advance(0.001)  # two things at one instant have no order
            actions = {
                self.remove: 4,
                self.retry: 2,
                self.pause: 1,
                self.resume: 2,
                self.try_now: 1,
            }
            self.random.choices(list(actions), list(actions.values()))[0]()
            self.tries.hurried_at = self.clock.now()
            self.check_ledger()
            self.check_counts()
        super().work()

    def calm_down(self):
        self.app.resume("work")
        self.tries.hurried_at = self.clock.now()
        self.paused.clear()
        super().calm_down()

    # What the operator can do

    def remove(self):
        action = self.random.choice(["discard", "dead_letter"])
        filters = self._filters()
        self.check_ledger()  # it notes what has expired
        matching, running = self._find(**filters), self._running()
        rehearsed = getattr(self.app.messages, action)(dry_run=True, **filters)
        count = getattr(self.app.messages, action)(**filters)
        gone = self.pending - self._find()
        assert len(gone) == count == rehearsed
        assert gone <= matching - running, "it took a message that it should have left"
        self.end(gone, "dead" if action == "dead_letter" else "discarded")
        self.excused |= gone
        self.tries.options_changed = True  # what is left of a suspect's item starts afresh

    def retry(self):
        filters, delayed = self._filters(), self._find(state="scheduled")
        hurried = delayed & self._find(**filters)
        self.app.messages.retry(**filters)
        assert self._find(state="scheduled") == delayed - hurried
        self.position.update({n: (self.clock.now(), n) for n in hurried})
        self.due_at |= dict.fromkeys(hurried, self.clock.monotonic())
        if self.clock.is_behind:
            self.displace(hurried)

    def pause(self):
        tenant = self.random.choice([None, *self.tenants])
        self.app.pause("work", tenant)
        self.paused.add(tenant)

    def resume(self):
        tenant = self.random.choice([None, *self.tenants])
        self.app.resume("work", tenant)
        self.paused = self.paused - {tenant} if tenant else set()

    def try_now(self):
        database = self.app.runtime.database
        scopes = [one.scope for one in self.app.status()["work"].scopes]
        pausing.try_now(database, "work", self.random.choice([None, *scopes]))

    # What must hold

    def check_counts(self):
        status = self.app.status()["work"]
        for state in STATES:
            assert self.app.messages.count(state=state) == getattr(status, state), state
        assert {*status.paused_tenants, *[None] * status.paused} == self.paused

    def check_lease(self, call):
        super().check_lease(call)
        if call.lease.kind is not Kind.RECOVER:
            tenant = self.messages[int(call.lease.rows[0].id)].tenant
            assert not self.paused & {None, tenant}, "a paused message was leased"

    def _filters(self):
        random, pending = self.random, sorted(self.pending)
        some = [str(n) for n in pending if random.random() < 0.2]
        return random.choice([
            {"ids": some}, {"ids": some}, {"ids": some[:1]}, {"ids": some, "state": "retrying"},
            {"state": random.choice(STATES)}, {"suspect": True}, {"error_type": self.error},
            {"tenant": random.choice(self.tenants), "handler": "work"},
        ])  # fmt: skip

    def _find(self, **filters):
        return {message.message.n for message in self.app.messages.find(**filters)}

    def _running(self):
        """What the workers hold, of those whose heartbeat is in time."""
        live = {worker.id for worker in self.app.status()["work"].workers}
        found = self.connection.execute("SELECT id FROM thresher_leases WHERE fate IS NULL")
        kept = {id for (id,) in found}
        return {
            int(row.id)
            for worker in self.workers
            if worker.context.id in live
            for call in worker.dispatcher.calls()
            if call.lease.id in kept and not has_committed(call)
            for row in call.lease.rows
        }
