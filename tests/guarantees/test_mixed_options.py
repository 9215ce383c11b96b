"""Workers whose options differ, as during a deploy, share one queue."""

import thresher
from tests.support.messages import Job, Spy, dead, jobs
from tests.support.stepper import Stepper


def test_one_does_not_form_for_ever_what_the_other_breaks_up(open_app, shared_url, clock):
    """The rows have no stored weight, so the large batch is trimmed only once it is leased."""
    large = Spy(size=16, max_wait=0, weigh=lambda job: 2, max_weight=5)
    small = Spy(size=1, max_wait=0)
    apps = [open_app(shared_url, spy.handler, clock=clock) for spy in (large, small)]
    apps[1].publish_many(jobs(16))
    forms, breaks = map(Stepper, apps)
    for _ in range(40):
        if call := forms.claim():
            forms.finish(call)
        breaks.dispatcher.step()
        if call := breaks.take():
            breaks.finish(call)
        clock.advance(1)
    assert sorted(large.handled + small.handled) == list(range(16))
    assert max(map(len, large.calls), default=0) <= 2
    assert not dead(apps[0])


def test_a_fate_goes_to_its_own_message_in_a_batch_that_a_batcher_had_reordered(
    open_app, shared_url, clock
):
    def backwards(members):
        return [thresher.Item(member.message, [member]) for member in reversed(members)]

    @thresher.batch(name="work", max_wait=0, batcher=backwards, message_type=Job)
    def before(items: list[Job]):
        raise thresher.RetryLater(1)

    @thresher.batch(name="work", max_wait=0)
    def after(items: list[Job], outcome: thresher.Outcome):
        for job in items:
            if job.bad:
                outcome.dead_letter(job, "bad")

    old, new = (open_app(shared_url, handler, clock=clock) for handler in (before, after))
    old.publish_many(jobs(2, bad=[1]))
    worker = Stepper(old)
    worker.finish(worker.claim())
    clock.advance(5)
    new.drain()
    assert dead(new) == [1]
