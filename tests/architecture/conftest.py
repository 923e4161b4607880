import pytest

import parallel_ad as pad
from parallel_ad import cli
from parallel_ad.architecture import registry


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "TYPES", dict(registry.TYPES))
    pad.seed(0)


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        code = cli.main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == status, out + err
        return out + err if status else out

    return run
