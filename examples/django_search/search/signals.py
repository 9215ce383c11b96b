from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from .handlers import Delete, Upsert, app
from .models import Article


@receiver(post_save, sender=Article)
def article_saved(instance, **_):
    app.publish(Upsert(instance.pk, instance.text))


@receiver(post_delete, sender=Article)
def article_deleted(instance, **_):
    app.publish(Delete(instance.pk))
