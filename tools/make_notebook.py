"""Writes examples/tutorial.ipynb from docs/tutorial.md: python tools/make_notebook.py"""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "examples" / "tutorial.ipynb"


def build_notebook() -> dict[str, Any]:
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    text = re.sub(r"^!\[.*\n\n", "", text, flags=re.MULTILINE)  # The notebook draws these itself.
    text = re.sub(r"\]\((?=[\w/-]+\.md)", "](../docs/", text)
    cells: list[dict[str, Any]] = []
    # Splitting on a group yields prose and code alternately.
    for index, part in enumerate(re.split(r"^```python\n(.*?)^```\n", text, flags=re.MULTILINE | re.DOTALL)):
        cell: dict[str, Any] = {"id": f"cell-{index}", "metadata": {}, "source": part.strip().splitlines(keepends=True)}
        if index % 2:
            cells.append(cell | {"cell_type": "code", "execution_count": None, "outputs": []})
        elif part.strip():
            cells.append(cell | {"cell_type": "markdown"})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}


if __name__ == "__main__":
    NOTEBOOK.write_text(json.dumps(build_notebook(), indent=1, ensure_ascii=False) + "\n", "utf-8")
