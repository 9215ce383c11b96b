import re
import shutil
import sys
from pathlib import Path

from tests.support import own

EXAMPLE = Path(__file__).parents[2] / "examples" / "django_search"


def test_the_readmes_commands_keep_the_search_table_up_to_date(project):
    ignore = shutil.ignore_patterns("site.db*")
    shutil.copytree(EXAMPLE, project.path, dirs_exist_ok=True, ignore=ignore)
    readme = (EXAMPLE / "README.md").read_text()
    printed = []
    for command in re.search(r"```sh\n(.*?)```", readme, re.DOTALL)[1].splitlines():
        program, *arguments = command.split()
        module = ["-m", program] if program == "thresher" else []
        result = project.run(sys.executable, *module, *arguments)
        assert result.returncode == 0, result.stderr
        printed.append(result.stdout.splitlines())
    *_, worked, found = printed
    assert f"`{worked[0]}`" in readme
    assert worked[1] == "54 handled, 0 dead, 0 discarded, 0 left"
    assert found == ["Wheat and barley, draft 50", "Barley alone"]
    words = own.run(f"sqlite:///{project.path}/site.db", "SELECT DISTINCT word FROM search_posting")
    assert {word for (word,) in words} == {"wheat", "and", "barley", "draft", "50", "alone"}
