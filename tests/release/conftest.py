import shutil
import subprocess
import sys

import pytest

from lbctl.kernel import pins
from tests.release.trees import RELEASE, ROOT


@pytest.fixture(scope="session")
def released():
    """The released commit, installed by pip beside the current tree, whose dependencies it uses."""
    (build := ROOT / "build").mkdir(exist_ok=True)
    target, source = build / RELEASE, build / f"{RELEASE}-source"
    with pins.lock_when_free(build, seconds=240):
        if not target.exists():
            shutil.rmtree(source, ignore_errors=True)
            source.mkdir()
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            pip += ["--no-build-isolation", "--target", source / "installed", source]
            subprocess.run(pip, check=True)
            (source / "installed").rename(target)
    return target
