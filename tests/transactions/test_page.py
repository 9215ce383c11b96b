"""The examples of docs/transactions.md."""

import re
import sys
from pathlib import Path

from tests.support import own

PAGE = Path(__file__).parents[2] / "docs" / "transactions.md"
SIGN_UP = """
import mysite.worker
from django.core.management import call_command
from mysite.accounts import sign_up

call_command("migrate")
sign_up("ada")
"""


def test_the_pages_examples_run(project):
    (project.path / "mysite").mkdir()
    script = []
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if named := re.match(r"# file: (\S+)", block):
            project.write(named[1], block)
        else:
            script.append(block)
    project.write("page.py", "\n".join(script))
    for command in (
        ["page.py"],
        ["-c", SIGN_UP],
        ["-m", "thresher", "run", "mysite.worker:app", "--drain"],
    ):
        result = project.run(sys.executable, *command)
        assert result.returncode == 0, result.stderr
    users = own.run(
        f"sqlite:///{project.path}/site.db", "SELECT username, is_active FROM auth_user"
    )
    assert users == [("ada", 1)]
