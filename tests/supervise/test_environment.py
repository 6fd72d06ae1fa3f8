import pytest

from safelaunch.core.folder import RunFolder
from safelaunch.supervise.command import recognise
from safelaunch.supervise.environment import hash_seed


@pytest.mark.parametrize(
    ("name", "text", "is_set"),
    [
        ("train.py", "import torch", True),
        ("train.py", "os.environ['PYTHONHASHSEED'] = str(seed)", True),
        ("train.py", "# set PYTHONHASHSEED to a fixed value", True),
        ("train.py", "if 'PYTHONHASHSEED' not in os.environ: start_again()", False),
        ("train.py", "if not os.getenv('PYTHONHASHSEED'): start_again()", False),
        ("train.py", "if os.environ['PYTHONHASHSEED'] == '0': pass", False),
        ("train.sh", "export PYTHONHASHSEED=${PYTHONHASHSEED:-0}", False),
    ],
)
def test_a_script_that_chooses_its_hash_seed_is_left_to_that(tmp_path, monkeypatch, name, text, is_set):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / name).write_text(text)
    command = recognise(["python" if name.endswith(".py") else "bash", str(tmp_path / name)])
    assert bool(hash_seed(command, RunFolder(tmp_path))) == is_set


def test_the_users_hash_seed_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    assert hash_seed(recognise(["python", "train.py"]), RunFolder(tmp_path)) == {}
