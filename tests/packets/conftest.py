import itertools

import pytest

from lbctl.kernel import pins
from lbctl.lab.host import Host
from tests.packets.rig import Rig


@pytest.fixture(scope="module")
def new_pins(tmp_path_factory):
    host, numbers = Host("pins", tmp_path_factory.mktemp("rig")), itertools.count()

    def make():
        pins.prepare(directory := host.path(f"/sys/fs/bpf/rig{next(numbers)}"))
        return directory

    yield make
    host.close()


@pytest.fixture(scope="module")
def new_rig(new_pins):
    return lambda text, **options: Rig(new_pins(), text, **options)
