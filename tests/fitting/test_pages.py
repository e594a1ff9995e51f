"""The fitting pages show what their code prints."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["guides/fitting.md", "guides/fitting-priors.md", "examples/enzyme-kinetics.md"])
def test_printed_reports_are_current(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(python|text)\n(.*?)^```", (DOCS / name).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    last, namespace = max(place for place, (kind, _) in enumerate(blocks) if kind == "text"), {}
    for kind, block in blocks[: last + 1]:
        if kind == "python":
            exec(block, namespace)
        else:
            assert capsys.readouterr().out == block
