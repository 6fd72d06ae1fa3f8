from pathlib import Path

import pytest

from safelaunch.agent.adapters.handwritten.commands import is_named, words_of


@pytest.mark.parametrize(
    ("command", "names_it"),
    [
        ("cp out/last.pt out/best.pt", True),
        ("rm -f 'out/'*.pt; rm -f out/l*.pt", True),
        (["aws", "s3", "sync", Path("out"), "s3://bucket"], True),
        (["python", "score.py", "--model=./out/last.pt"], True),
        ("cd runs/../out/ && cp last.pt best.pt", True),
        ("nvidia-smi --format=csv,noheader", False),
        ("git -C . rev-parse HEAD > commit", False),
        ("df -h /", False),
    ],
)
def test_a_command_names_a_save_by_its_path_its_folder_or_a_pattern(tmp_path, monkeypatch, command, names_it):
    monkeypatch.chdir(tmp_path)
    assert is_named(Path.cwd() / "out" / "last.pt", words_of(command), Path.cwd()) == names_it
