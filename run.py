"""Creates a .venv with the tested versions, then runs an `nca` command or a development task.

python run.py demo      any `nca` command and its arguments
python run.py test      pytest, and any arguments for it; slow tests are deselected unless -m is given
python run.py lint      ruff and mypy
python run.py docs      builds the manual into site/

Only `test`, `lint` and `docs` install the development tools.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--no-compile", "--constraint", "constraints.txt")
DEVELOPMENT_COMMANDS = ("test", "lint", "docs")


def run_python(*arguments: str, cwd: Path | None = ROOT) -> None:
    """Run the venv's interpreter, and exit with its status if that is nonzero."""
    exit_status = subprocess.call([str(VENV_PYTHON), *arguments], cwd=cwd)
    if exit_status:
        sys.exit(exit_status)


def compute_install_hash() -> str:
    """Hash the files that determine the installed versions, and `ROOT`, which an editable install records."""
    content = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt", ".python-version"))
    return hashlib.sha256(content + os.fsencode(ROOT)).hexdigest()


def install_project(*, development: bool) -> None:
    """Install the project into the venv, with the `dev` extra if `development`, unless it is up to date."""
    install_hash = compute_install_hash()
    requirement = ".[dev]" if development else "."
    stamp_path = VENV / "installed"
    # The `dev` extra includes the runtime dependencies.
    if stamp_path.exists() and stamp_path.read_text() in (f"{install_hash} {requirement}", f"{install_hash} .[dev]"):
        return
    print(f"Installing into {VENV}", file=sys.stderr, flush=True)
    create_venv()
    run_python(*PIP_INSTALL, "--editable", requirement)
    stamp_path.write_text(f"{install_hash} {requirement}")


def create_venv() -> None:
    """Create the venv. An existing one is kept, with its packages, if its Python matches `.python-version`."""
    version = (ROOT / ".python-version").read_text().strip()
    if VENV_PYTHON.exists() and f"= {version}." in (VENV / "pyvenv.cfg").read_text("utf-8"):
        return
    is_current_version = version == f"{sys.version_info.major}.{sys.version_info.minor}"
    interpreter = sys.executable if is_current_version else shutil.which(f"python{version}")
    if interpreter is None:
        sys.exit(f"run.py requires python{version} on PATH, and was started by Python {sys.version.split()[0]}.")
    subprocess.run([interpreter, "-m", "venv", "--clear", VENV], cwd=ROOT, check=True)


def main(command: str = "--help", *arguments: str) -> None:
    install_project(development=command in DEVELOPMENT_COMMANDS)
    if command == "test":
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Two workers share the cores.
        xdist_options = ("--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder")
        # pytest uses the last -m, so one in `arguments` overrides this default.
        run_python("-m", "pytest", *xdist_options, "-m", "not slow", *arguments)
    elif command == "lint":
        run_python("-m", "ruff", "check")
        run_python("-m", "ruff", "format", "--check")
        run_python("-m", "mypy")
    elif command == "docs":
        run_python("-m", "mkdocs", "build", *arguments)
    else:
        run_python("-m", "nca_training", command, *arguments, cwd=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
