"""Bodies that an old release stored come back as the values that it gave."""

import sys

import pytest

from tests.upgrade import releases

APP = """
    import dataclasses, datetime
    import attrs, msgspec, pydantic, thresher

    @pydantic.dataclasses.dataclass
    class Checked:
        blob: bytes
        cents: int = pydantic.Field(gt=0, alias="euros")

        @pydantic.field_validator("cents")
        def to_cents(euros):
            return euros * 100

    @attrs.define
    class Converted:
        cents: int = attrs.field(converter=lambda euros: euros * 100)
        _private: int = 3

    class Model(pydantic.BaseModel):
        full_name: str = pydantic.Field(alias="fullName")
        wait: datetime.timedelta = datetime.timedelta(1)

    class Struct(msgspec.Struct, rename="camel"):
        the_model: Model
        parts: dict[int, Checked | int]

    @dataclasses.dataclass
    class Plain:
        struct: Struct
        converted: list[Converted]

    checked, converted, model = Checked(b"\\xff", euros=5), Converted(5), Model(fullName="é")
    struct = Struct(model, {1: checked, 2: 2})
    sent, seen = [checked, converted, model, struct, Plain(struct, [converted])], []

    @thresher.batch
    def work(items: list[Checked | Converted | Model | Struct | Plain]):
        seen.extend(items)

    app = thresher.App([work], store="sqlite:///store.db")
"""


@pytest.mark.parametrize("format", releases.RELEASES)
def test_its_bodies_decode_to_the_same_values_and_its_messages_are_still_taken(project, format):
    project.write("shop.py", APP)
    releases.run(project, format, "from shop import *; app.publish_many(sent)")
    new = "from shop import *; app.publish_many(sent); app.drain(); assert seen == 2 * sent, seen"
    result = project.run(sys.executable, "-c", new)
    assert result.returncode == 0, result.stderr
