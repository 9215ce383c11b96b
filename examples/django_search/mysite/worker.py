"""The worker's entry point, as wsgi.py is a web server's: `thresher run mysite.worker:app`."""

import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
django.setup()

from search.handlers import app  # noqa: E402, F401
