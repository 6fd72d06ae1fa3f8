"""Loaded by a .pth file: swaps the kernels once torch's extension is in, before any other import hook sees torch."""

import ctypes
import os
import sys


class KernelInstaller:
    """An import hook that finds nothing. torch imports torch.cuda after its extension and before it runs a kernel."""

    installed = False

    def find_spec(self, name, path=None, target=None):
        # It stays on sys.meta_path: Python is iterating over that list, and would skip the next finder.
        if name == "torch.cuda" and not self.installed:
            self.installed = True
            ctypes.CDLL(os.path.join(os.path.dirname(__file__), "kernels.so")).cudasim_install()


if "cudasim" in os.environ.get("LD_PRELOAD", ""):
    sys.meta_path.insert(0, KernelInstaller())
