"""Third-party data, which is not in the repository. Tests that need it are skipped if it is absent."""

from pathlib import Path

import pytest

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the third-party data in ../shared/data")
