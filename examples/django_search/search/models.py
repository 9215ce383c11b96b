from django.db import models, transaction


class Article(models.Model):
    text = models.TextField()

    @transaction.atomic  # so that post_save runs in the transaction too
    def save(self, **options):
        super().save(**options)


class Posting(models.Model):
    """One word of one article."""

    word = models.TextField(db_index=True)
    article_id = models.BigIntegerField(db_index=True)
