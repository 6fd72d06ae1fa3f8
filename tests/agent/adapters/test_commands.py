from pathlib import Path

import pytest

from safelaunch.agent.adapters.handwritten.commands import named_by


@pytest.mark.parametrize(
    ("command", "is_named"),
    [
        ("cp out/last.pt out/best.pt", True),
        ("rm -f 'out/'*.pt; rm -f out/l*.pt", True),
        (["aws", "s3", "sync", Path("out"), "s3://bucket"], True),
        (["python", "score.py", "--model=./out/last.pt"], True),
        ("nvidia-smi --format=csv,noheader", False),
        ("git -C . rev-parse HEAD > commit", False),
        ("df -h /", False),
    ],
)
def test_a_command_names_a_save_by_its_path_its_folder_or_a_pattern(tmp_path, monkeypatch, command, is_named):
    monkeypatch.chdir(tmp_path)
    assert named_by(command)(Path.cwd() / "out" / "last.pt") == is_named
