import re
import sys
from pathlib import Path

from tests.brokers import peers

PAGE = Path(__file__).parents[2] / "docs/brokers.md"


def test_the_pages_examples_run(redis, project):
    shipments = peers.Redis()
    script = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    ours = {"redis://localhost:6379": redis.url, "orders": redis.name, "shipments": shipments.name}
    for name, replacement in ours.items():
        script = script.replace(f'"{name}"', repr(replacement))
    project.write("shop.py", script)
    redis.put([b'{"id": 7}'])
    try:
        result = project.run(sys.executable, "shop.py")
        assert (result.returncode, result.stderr) == (0, "")
        assert [body for body, _ in shipments.take()] == [b'{"order":7}', b'{"order":8}']
    finally:
        shipments.close()
