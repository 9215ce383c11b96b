"""Workers that are replaced, and what that must not cost."""

import os
import signal

import pytest

from tests.support.messages import Job, Spy
from tests.support.processes import eventually, is_running
from tests.support.stepper import Stepper
from tests.workers.conftest import Shop
from thresher.worker.dispatcher import Dispatcher

SHOP = """
    kept = []

    @thresher.handler(concurrency=1)
    def mail(message: Mail, batch: thresher.BatchContext):
        record("mailed", [message.n, batch.attempt])
        {action}

    @thresher.handler
    def export(message: Export, batch: thresher.BatchContext):
        record("began")
        hold()
        record("exported", [batch.attempt, batch.stopping])

    app = thresher.App([mail, export])
"""


@pytest.mark.parametrize(
    ("option", "action"),
    [
        ("--max-calls=3", ""),
        ("--max-memory=200M", "kept.append(b'x' * 200 * 2**20)"),
        ("--processes=1", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.1)"),
    ],
)
def test_recycling_loses_no_call_and_uses_no_attempt(shop, option, action):
    shop.deploy(SHOP.format(action=action))
    shop.publish("[Export(0)]")
    shop.start(option)
    first = shop.wait_for("began")
    shop.publish("map(Mail, range(6))")
    shop.wait_for("mailed", 6)  # while the first worker is still at its export
    assert shop.values("mailed") == [[n, 1] for n in range(6)]
    assert len(set(shop.pids("mailed"))) >= 3
    shop.release()
    assert shop.wait_for("exported") == first
    assert shop.values("exported") == [[1, "SIGTERM" in action]]
    eventually(lambda: not is_running(first))
    assert "ERROR" not in shop.log


def test_max_calls_is_exact_though_calls_are_leased_ahead(shop):
    shop.deploy(SHOP.format(action=""))
    shop.publish("map(Mail, range(250))")
    result = shop.thresher("run", "--drain", "--max-calls", "100")
    assert result.stdout == "250 handled, 0 dead, 0 discarded, 0 left\n"
    pids = shop.pids("mailed")
    assert max(map(pids.count, set(pids))) <= 100
    assert len(set(pids)) <= 4


def test_work_goes_on_under_a_limit_that_the_app_alone_exceeds(small_shop):
    small_shop.deploy(SHOP.format(action=""))
    small_shop.publish("map(Mail, range(3))")
    assert small_shop.thresher("run", "--drain", "--max-memory=1K").stdout.startswith("3 handled")


@pytest.mark.parametrize("option", ["--max-memory=512", "--max-memory=0M", "--max-calls=0"])
def test_a_limit_that_makes_no_sense_is_refused(small_shop, option):
    assert small_shop.thresher("run", option).returncode == 2


def test_a_replaced_worker_takes_its_subprocesses_along_before_its_calls_run_again(shop):
    shop.deploy("""
        @thresher.handler(timeout=0.5, concurrency=1)
        def export(message: Export):
            lock = open("lock", "w")  # the subprocess inherits it, and holds it while it lives
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                record("children", "alone")
            except BlockingIOError:
                record("children", "beside another")
            subprocess.run(["sleep", "600"], stdout=lock)

        app = thresher.App([export])
    """)
    shop.publish("[Export(0)]")
    shop.start()
    shop.wait_for("children", 2)
    assert shop.values("children")[:2] == ["alone", "alone"]


def test_a_worker_whose_supervisor_is_killed_takes_its_subprocesses_along(small_shop):
    small_shop.deploy("""
        @thresher.handler
        def export(message: Export):
            child = subprocess.Popen(["sleep", "600"])
            record("children", child.pid)
            child.wait()

        app = thresher.App([export])
    """)
    small_shop.publish("[Export(0)]")
    supervisor = small_shop.start()
    small_shop.wait_for("children")
    supervisor.kill()
    eventually(lambda: not is_running(small_shop.values("children")[0]))


def test_ctrl_z_stops_the_workers_too(small_shop):
    small_shop.deploy(SHOP.format(action=""))
    supervisor = small_shop.start()
    [worker] = eventually(small_shop.phases)

    def state():
        with open(f"/proc/{worker}/stat") as stat:
            return stat.read().rpartition(") ")[2][0]

    supervisor.send_signal(signal.SIGTSTP)
    os.waitpid(supervisor.pid, os.WUNTRACED)
    eventually(lambda: state() == "T")
    supervisor.send_signal(signal.SIGCONT)
    small_shop.publish("[Mail(0)]")
    assert small_shop.wait_for("mailed") == worker


def test_there_are_at_most_twice_as_many_workers_as_processes(small_shop):
    small_shop.deploy(SHOP.format(action="").replace("handler\n", "handler(concurrency=1)\n"))
    small_shop.publish("map(Export, range(3))")
    small_shop.start("--max-calls=1")
    workers = [small_shop.wait_for("began", count) for count in (1, 2)]
    eventually(lambda: f"Worker {workers[1]} will be replaced once" in small_shop.log)
    assert small_shop.thresher("status").returncode == 0  # as long as a third would take to start
    assert small_shop.phases() == dict.fromkeys(workers, "replaced")
    small_shop.release()
    small_shop.wait_for("exported", 3)


@pytest.mark.parametrize(("start_takes", "takes_over"), [(1, True), (16, False)])
def test_a_replacement_carries_on_the_wait_for_a_silent_worker_unless_there_was_a_gap(
    make_app, clock, start_takes, takes_over
):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0))
    silent, contact = Stepper(app), None
    silent.heartbeat.beat()
    silent.claim()
    for _ in range(35):
        clock.advance(start_takes)
        worker = Stepper(app)
        worker.context.contact = contact
        worker.heartbeat.beat()
        contact = worker.context.contact
    assert bool(worker.claim()) == takes_over


def test_workers_that_live_for_less_than_a_lease_take_over_from_a_lost_machine(
    project, postgres_url
):
    shop = Shop(project, postgres_url)
    shop.deploy(SHOP.format(action="").replace("export])", "export], lease=10)"))
    shop.publish("[Export(0)]")
    lost = shop.start()
    shop.wait_for("began")
    project.kill(lost)
    shop.publish("map(Mail, range(1000))")
    shop.start("--max-calls=1")
    shop.wait_for("began", 2)


def test_no_handler_always_gets_a_workers_few_calls(make_app):
    app = make_app(*[Spy(name=name, size=1, max_wait=0).handler for name in "ab"])
    app.publish_many(map(Job, range(20)))
    served = set()
    for seed in range(10):
        context = Stepper(app, seed).context
        context.calls_left = 1
        (dispatcher := Dispatcher(context)).step()
        served.update(call.handler.name for call in dispatcher.calls())
    assert served == {"a", "b"}


SLOW_TO_EXIT = """
    import threading
    from thresher.cli import child

    vars(child).update({graces})

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield
        {on_exit}

    @thresher.handler(concurrency=1)
    def mail(message: Mail):
        record("mailed")

    app = thresher.App([mail], lifespan=lifespan)
"""


@pytest.mark.parametrize(
    ("graces", "on_exit"),
    [
        ("EXIT_GRACE=0.5", "threading.Thread(target=hold, daemon=False).start()"),
        ("LIFESPAN_GRACE=0.5", "await asyncio.Event().wait()"),
        ("LIFESPAN_GRACE=0.5", "hold()"),
    ],
)
def test_a_worker_that_is_done_and_does_not_exit_is_killed(small_shop, graces, on_exit):
    small_shop.deploy(SLOW_TO_EXIT.format(graces=graces, on_exit=on_exit))
    small_shop.publish("[Mail(0)]")
    result = small_shop.thresher("run", "--drain", "--max-calls=1")
    assert (result.returncode, result.stdout) == (0, "1 handled, 0 dead, 0 discarded, 0 left\n")
    assert "is done but has not exited" in result.stderr


def test_a_lifespan_that_raises_on_exit_is_reported(small_shop):
    small_shop.deploy(SLOW_TO_EXIT.format(graces="", on_exit="raise OSError('no flush')"))
    small_shop.publish("[Mail(0)]")
    small_shop.start("--max-calls=1")
    eventually(lambda: "no flush" in small_shop.log)
