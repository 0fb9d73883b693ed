from contextlib import closing

import pytest
from edited_loops import Ranks
from harness import Launcher


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Launcher(tmp_path, preload="import cloudpickle, pytest")) as Ranks.launcher:
        yield Ranks.launcher
