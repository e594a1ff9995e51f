import io
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from symnet.cli.main import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run a command line in an empty folder, with `data` as data.csv."""
    monkeypatch.chdir(tmp_path)

    def run(*words, data=None, stdin=b""):
        if data is not None:
            Path("data.csv").write_bytes(data.encode())
            words = (*words, "--data", "data.csv")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        code = main(words)
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, lines=out.splitlines())

    return run
