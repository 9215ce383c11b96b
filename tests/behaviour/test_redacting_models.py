"""`on_dead_letter` and pydantic models, whose bodies hold more or less than their dumps."""

import json
from dataclasses import replace

import pydantic

import thresher
from thresher.core.letters import apply_hook
from thresher.core.messages import DeadRow


class User(pydantic.BaseModel):
    email: str
    nick: str | None = None
    password: str = pydantic.Field(default="", exclude=True)


@thresher.handler
def greet(user: User):
    raise thresher.Poison(user)


def test_a_body_that_a_hook_rewrites_as_json_still_decodes(open_app):
    def hide(letter):
        body = json.loads(letter.body) | {"email": "[hidden]"}
        return replace(letter, body=json.dumps(body).encode())

    app = open_app("memory://", greet, on_dead_letter=hide)
    app.publish(User(email="ada@example.com"))
    app.drain()
    assert [letter.message for letter in app.dead_letters.find()] == [User(email="[hidden]")]


def test_a_change_to_a_field_that_is_never_dumped_is_a_redaction():
    def hide(letter):
        letter.message.password = "[hidden]"

    body = b'{"email":"a","password":"secret"}'  # as a source may bring it
    row = DeadRow("greet", "", None, "1", "*User", None, None, "E", "", "", "", 1, 0, 0, 0, body)
    stored, failure = apply_hook(hide, row, greet)
    assert (b"secret" in stored.body, stored.redacted, failure) == (False, 1, None)
