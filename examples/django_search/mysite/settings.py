from pathlib import Path

DATABASE = Path(__file__).resolve().parent.parent / "site.db"

INSTALLED_APPS = ["search"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATABASE,
        # Otherwise a transaction that reads and then writes fails at once if the worker is writing.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
# The same database, so that a message commits with the article that it is about.
THRESHER_STORE = f"sqlite:///{DATABASE}"
