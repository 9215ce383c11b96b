from django.core.management.base import BaseCommand
from django.db import transaction

from ...models import Article


class Command(BaseCommand):
    help = "Write some articles, as a busy editor would."

    def handle(self, **_):
        article = Article.objects.create(text="Wheat")
        for draft in range(1, 51):
            article.text = f"Wheat and barley, draft {draft}"
            article.save()
        Article.objects.create(text="Barley alone")
        Article.objects.create(text="Barley, withdrawn").delete()
        with transaction.atomic():
            Article.objects.create(text="Barley, rolled back")
            transaction.set_rollback(True)
