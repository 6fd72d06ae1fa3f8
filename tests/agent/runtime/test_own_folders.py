import math
import os
import time
from pathlib import Path

import pytest

from safelaunch.agent.runtime.own_folders import OwnFolders
from safelaunch.core.rungs import OLD_FOLDERS


@pytest.fixture
def attempt(worker_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    originals = {name: getattr(os, name) for name in ("mkdir", "stat", "listdir", "scandir")}

    def begin(hides=False):
        for name, original in originals.items():
            monkeypatch.setattr(os, name, original)
        time.sleep(0.02)  # a file's times move in ticks
        worker = worker_with()
        if hides:
            worker.bar(OLD_FOLDERS)
        OwnFolders(worker).install()
        return worker

    return begin


def test_only_a_folder_of_this_run_may_be_made_again_and_only_once(attempt):
    os.mkdir("anothers")
    attempt()
    os.makedirs("out/logs")
    attempt()
    assert os.path.isdir("out/logs")
    os.makedirs("out/logs")
    for taken in ("out/logs", "anothers"):
        with pytest.raises(FileExistsError):
            os.mkdir(taken)


def test_a_hidden_folder_comes_back_empty_and_gets_its_files_with_the_loop(attempt):
    Path("results.csv").write_text("older")
    attempt()
    for folder in ("out", "next_fold", ".cache"):
        Path(folder).mkdir()
        Path(folder, "best.pt").write_text("weights")
    Path("results.csv").write_text("older, and more")
    worker = attempt(hides=True)
    assert not any(map(os.path.exists, ("out", "out/best.pt", b"out")))
    assert all(map(os.path.exists, ("results.csv", ".cache/best.pt")))
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    assert os.listdir("out") == next(os.walk("out"))[2] == ["config.json"]
    worker.has_trained = True
    assert sorted(os.listdir("out")) == ["best.pt", "config.json"] and not Path("next_fold").exists()


@pytest.mark.parametrize("name", ["link", "symlink"])
def test_a_relaunch_may_link_to_where_it_did_before_but_not_over_an_older_file(worker_with, tmp_path, name):
    (older := tmp_path / "older.pt").write_text("another run's")
    os.utime(older, (1, 1))
    worker = worker_with()
    for each, text in (("last.pt", "first attempt"), ("new.pt", "second attempt")):
        (tmp_path / each).write_text(text)
    folders = OwnFolders(worker)
    folders._began = math.inf
    folders._put(getattr(os, name), src=tmp_path / "new.pt", dst=tmp_path / "last.pt")
    with pytest.raises(FileExistsError):
        folders._put(getattr(os, name), src=tmp_path / "new.pt", dst=older)
    assert ((tmp_path / "last.pt").read_text(), older.read_text()) == ("second attempt", "another run's")
