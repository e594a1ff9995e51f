import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import symnet


@pytest.mark.parametrize("linked", [False, True])
def test_a_read_only_file_is_left_alone(tmp_path, linked):
    (path := tmp_path / "kept").write_text("precious")
    path.chmod(0o444)
    (link := tmp_path / "link").symlink_to(path)
    with pytest.raises(symnet.SymnetError, match="read-only"):
        symnet.save(symnet.compile("x"), link if linked else path)
    assert path.read_text() == "precious" and sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_named_pipe_is_sent_the_file(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        loaded = pool.submit(symnet.load, path)
        symnet.save(symnet.compile("2*x"), path)
    assert loaded.result()(3) == 6 and stat.S_ISFIFO(path.stat().st_mode)
