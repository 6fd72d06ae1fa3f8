import math
import os
import shutil
from os import remove

import pytest
import torch
from safetensors.torch import save_file
from torch import save

from safelaunch.agent.checkpoint.files import FileGuard


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "write",
    [
        lambda path: save(torch.ones(1), path),
        lambda path: save_file({"weight": torch.ones(1)}, path),
        lambda path: torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), path),
        lambda path: remove(path),
        lambda path: remove(path=path),
        lambda path: shutil.copyfile(src=__file__, dst=path),
        lambda path: os.link(src=__file__, dst=path),
    ],
)
def test_an_earlier_attempts_file_stays_however_the_script_names_the_function(tmp_path, write):
    (best := tmp_path / "best").write_text("trained")
    guard = FileGuard({}, math.inf, pytest.fail)
    with guard.patches:
        write(os.fspath(best))
    assert best.read_text() == "trained"
