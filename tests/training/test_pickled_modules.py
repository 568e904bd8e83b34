"""The module paths of `nca_training` that SB3 zips of release 0.1 pickle."""

import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["", "import nca_training"], ids=["fresh_process", "after_import"])
def test_soap_unpickles_from_0_1_path_and_imports_torch_lazily(imports):
    script = f"""
import pickle, sys
{imports}
print("torch" in sys.modules, pickle.loads(b"cnca_training.soap\\nSoap\\n.").__module__)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["False", "nca_policies.soap"]
