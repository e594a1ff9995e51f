"""Uses each dependency and extra once. `make floors` runs it with their lowest stated versions."""

import contextlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import symnet
from symnet.cli.main import main
from symnet.data.columns import Columns

X = np.linspace(1, 3, 30)
DATA = {"x": X, "y": 2 * X**2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*words, "--json"]) == 0
    return json.loads(printed.getvalue())


def test_torch_sympy_numpy_and_mpmath():
    net = symnet.compile("sin(x)*y + gamma(y)")
    assert net(0, 3) == 2 and net.jacobian()(0, 3)[0] == 3 and net.numpy()(0, 3) == 2
    assert symnet.verify(symnet.compile("x*y + exp(x)"), (1, 2)).ok


def test_platformdirs():
    from symnet.compiler.targets.c import cache

    assert cache.platformdirs.user_cache_path("symnet").is_absolute()
    assert symnet.compile("x*y").fuse("native")(3, 4) == 12


def test_wcwidth():
    with pytest.raises(symnet.SymnetError, match=r"\^"):
        symnet.compile("温度 + * 2")


def test_safetensors():
    symnet.save(symnet.compile("k*x", parameters={"k": 1.5}), "net.symnet")
    assert symnet.load("net.symnet")(2) == 3


def test_networkx_and_pygraphviz():
    symnet.draw(symnet.compile("x*y + 1"), "graph.svg")
    assert "<svg" in Path("graph.svg").read_text()


def test_scipy_matplotlib_and_pandas():
    import pandas as pd

    result = symnet.fit("a*x^2", pd.DataFrame(DATA), "y", sigma=0.1)
    assert result.params["a"] == pytest.approx(2) and result.interval()["a"][0] < 2
    assert len(result.to_frame()) == 1
    result.plot("fit.png")
    assert Path("fit.png").stat().st_size
    assert symnet.compile(symnet.interpolant(X, X**2, kind="cubic")(2))().item() == pytest.approx(4)


@pytest.mark.parametrize("package", ["pandas", "polars", "pyarrow"])
def test_narwhals(package):
    module, cells = __import__(package), {"x": [1.5, None], "kind": ["b", "a"]}
    frame = module.table(cells) if package == "pyarrow" else module.DataFrame(cells)
    table = Columns(frame.astype({"kind": "category"}) if package == "pandas" else frame)
    assert table["x"].missing.tolist() == [False, True] and table["kind"].levels == ("a", "b")
    assert symnet.propagate("2*x", frame, std={"x": 1}).std[0] == 2


def test_joblib_and_tqdm():
    result = symnet.discover(DATA, "y", max_evaluations=300, n_jobs=2, progress=True)
    assert str(result.expr) == "2*x**2"


def test_scikit_learn():
    assert symnet.SymbolicRegressor(max_evaluations=300).fit(X[:, None], DATA["y"]).score(X[:, None], DATA["y"]) > 0.99


def test_pint():
    import pint

    assert symnet.propagate("x", {"x": pint.Quantity(2, "m")}, std={"x": pint.Quantity(5, "mm")}).std == 0.005
    assert str(symnet.discover(DATA, "y", units={"x": "m", "y": "m^2"}, max_evaluations=300).expr) == "2*x**2"


def test_chardet():
    Path("table.csv").write_bytes("x (µm),T (°C)\n1,2\n".encode("cp1252"))
    assert command("eval", "x + T", "--data", "table.csv") == {"x (µm)": 1, "T (°C)": 2, "result": 3}


def test_calamine():
    cells = ['office:value-type="string"><text:p>x</text:p>', 'office:value-type="float" office:value="2">']
    rows = "".join(f"<table:table-row><table:table-cell {cell}</table:table-cell></table:table-row>" for cell in cells)
    with zipfile.ZipFile("table.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert command("eval", "3*x", "--data", "table.ods") == {"x": 2, "result": 6}


def test_onnx():
    import onnxruntime

    x = torch.tensor([1.0, 2.0])
    torch.onnx.export(symnet.compile("x^2 + 1").eval(), (x,), "net.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {session.get_inputs()[0].name: x.numpy()})[0].tolist() == [2, 5]
