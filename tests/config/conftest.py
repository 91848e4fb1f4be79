import json

import pytest

from tests.project import BASE
from zerotrain.config.read.files import read_config


@pytest.fixture
def read(tmp_path):
    """Write a config and read it. `base.json` lies beside it."""
    (tmp_path / "base.json").write_text(json.dumps(BASE))

    def write_and_read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return read_config(tmp_path / name)

    return write_and_read
