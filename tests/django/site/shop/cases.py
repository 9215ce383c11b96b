"""A user's tests. Both Django's runner and pytest-django run them."""

from contextlib import suppress

from asgiref.sync import sync_to_async
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import timezone, translation

from thresher.testing import Sandbox

from .handlers import Placed, Shipped, app, finished, place, ship


class WithHarness:
    def setUp(self):
        self.harness = self.enterContext(Sandbox()).harness(app)

    def test_handlers_see_what_the_test_wrote(self):
        place(1)
        assert self.harness.drain().handled == 2
        assert finished() == [1]

    async def test_they_do_in_an_async_test_too(self):
        await sync_to_async(place)(1)
        await app.publish_async(Placed(2))
        assert (await self.harness.drain_async()).handled == 4
        assert await sync_to_async(finished)() == [1]

    async def test_a_sync_view_under_an_async_client_may_run_them(self):
        await sync_to_async(place)(1)
        assert (await sync_to_async(self.harness.drain)()).handled == 2
        assert await sync_to_async(finished)() == [1]

    def test_handlers_do_not_inherit_the_tests_language_or_zone(self):
        seen = self.note_language_and_zone()
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            app.publish_many([Placed(1), Shipped(1)])
            self.harness.drain()
            assert translation.get_language() == "de"
        assert seen == [("en-us", "America/Chicago")] * 2

    async def test_nor_those_of_an_async_test(self):
        seen = self.note_language_and_zone()
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            await app.publish_many_async([Placed(1), Shipped(1)])
            await self.harness.drain_async()
        assert seen == [("en-us", "America/Chicago")] * 2

    def note_language_and_zone(self):
        seen = []

        def note(_):
            seen.append((translation.get_language(), timezone.get_current_timezone_name()))

        async def note_async(event):
            note(event)

        self.harness.stub(ship, note)
        self.harness.stub("mail", note_async)
        return seen

    def test_only_what_commits_is_delivered(self):
        with transaction.atomic():
            place(-1)
            assert self.harness.drain().handled == 0
            transaction.set_rollback(True)
        with transaction.atomic():
            place(1)
            with suppress(IntegrityError), transaction.atomic():
                place(-2)
                place(1)
            savepoint = transaction.savepoint()
            place(-3)
            transaction.savepoint_rollback(savepoint)
            place(2)
        with suppress(KeyError), transaction.atomic(), transaction.atomic(savepoint=False):
            place(-4)
            raise KeyError
        with transaction.atomic(savepoint=False):
            place(3)
        app.publish(Placed(4), connection=connection)
        with transaction.atomic():
            app.publish(Placed(5), connection=False)
            transaction.set_rollback(True)
        self.harness.advance(1)
        assert [event.order for event in self.harness.calls_of(ship)[0].items] == [1, 2, 3, 4, 5]
        assert finished() == [1, 2, 3]


class InATransaction(WithHarness, TestCase):
    def test_djangos_own_assertions_see_nothing_of_the_harness(self):
        with self.captureOnCommitCallbacks() as callbacks:
            place(1)
        assert callbacks == []
        with self.assertNumQueries(4):  # two updates, and the savepoint around one
            self.harness.drain()

    def test_a_publish_on_commit_arrives_when_the_callbacks_are_run(self):
        with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
            transaction.on_commit(lambda: app.publish(Placed(1)))
        assert self.harness.published == [Placed(1)]


class Committing(WithHarness, TransactionTestCase):
    pass


class WithoutHarness(TestCase):
    def test_a_publish_works(self):
        place(1)
        assert app.status()["ship"].waiting == 0
        app.publish(Shipped(1), delay=60)
        assert app.status()["mail"].scheduled


class WithARealWorker(TransactionTestCase):
    def test_it_uses_the_test_database(self):
        place(1)
        with transaction.atomic():
            place(2)
            transaction.set_rollback(True)
        assert app.drain().handled == 2
        assert finished() == [1]
        in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        expected = "memory://" if in_memory else connection.settings_dict["NAME"]
        assert expected in app.runtime.database.name

    def test_no_worker_process_is_started_on_the_real_database(self):
        with self.assertRaisesMessage(CommandError, "app.drain()"):
            call_command("thresher", "run", "--drain")


class WithoutADatabase(SimpleTestCase):
    def test_a_publish_works(self):
        app.publish(Shipped(1), delay=60)
        assert app.status()["mail"].scheduled
