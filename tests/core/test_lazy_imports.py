"""Importing the package imports none of its parts."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("eager_import", ["", "1"])
def test_importing_the_package_needs_no_torch_whatever_lazy_loader_is_told(eager_import):
    script = "import os, sys, trainer; print('torch' in sys.modules, repr(os.environ['EAGER_IMPORT']))"
    environment = os.environ | {"EAGER_IMPORT": eager_import}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", repr(eager_import)]
