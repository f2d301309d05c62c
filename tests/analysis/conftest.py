import tarfile

import pytest


@pytest.fixture
def stored_runs(real_data, tmp_path):
    """A directory with the runs `demo`, `best-of-n`, `search` and `training`, in format 2."""
    with tarfile.open(real_data / "format-2.tar.gz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored" / "format-2"
