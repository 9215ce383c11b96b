from django.core.management.base import BaseCommand

from ...models import Article, Posting


class Command(BaseCommand):
    help = "Print the articles that have a word."

    def add_arguments(self, parser):
        parser.add_argument("word")

    def handle(self, word, **_):
        found = Posting.objects.filter(word=word.lower()).values("article_id")
        for article in Article.objects.filter(pk__in=found).order_by("pk"):
            self.stdout.write(article.text)
