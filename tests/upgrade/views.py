"""What the public interface shows of a queue, in a form that any two releases can compare.

It leaves out when the next try is, and whether a scope is `down`: a release may judge those anew.
"""

import json


def shown(app, name, format):
    """As much as the release of that format could show."""
    status = app.status()[name]
    counts = "waiting running retrying scheduled dead suspects"
    letter = "id tenant body headers error_type error traceback attempts sent_at failed_at reason"
    view = {
        "status": _fields(status, counts),
        "letters": [_fields(found, letter) for found in app.dead_letters.find(handler=name)],
    }
    if format >= 2:
        message = "id tenant state body headers attempts sent_at failing_since error_type error"
        found = app.messages.find(handler=name)
        view["messages"] = [_fields(each, f"{message} traceback suspect") for each in found]
        view["pauses"] = _fields(status, "paused paused_tenants")
    return json.loads(json.dumps(view, default=str))


def _fields(value, names):
    return {name: getattr(value, name) for name in names.split()}
