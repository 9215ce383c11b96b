"""The releases that began a store format, and how to run their real source.

Each archive is `git archive --format=zip -9 COMMIT:src thresher`, for b6198a6 and 26d854b. The
second leaves out `brokers`, `cli`, `dashboard`, `manage` and `testing`.
"""

import sys
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = {1: HERE / "thresher-0.1.0.zip", 2: HERE / "thresher-0.2.0.zip"}  # by format


def python(format, source):
    """The command that runs this source under a release. It may import from the tests."""
    paths = [str(RELEASES[format]), str(HERE.parents[1])]
    start = f"import sys; sys.path[:0] = {paths}; import thresher"
    return sys.executable, "-c", f"{start}; assert '.zip' in thresher.__file__\n{source}"


def run(project, format, source):
    result = project.run(*python(format, source))
    assert result.returncode == 0, result.stderr
