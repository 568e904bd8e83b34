"""Recognition of other code bases' weights, which `load` rejects with a pointer to `GrowingRule.from_state_dict`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import safetensors

from nca_envs.errors import ArgumentTypeError

_IMPORT_CALL = "GrowingRule.from_state_dict({}, feature_order=..., gradient_order=...) (docs/guides/importing.md)"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
# The start of a file that `torch.save` wrote before torch 1.6: its magic number, under pickle protocol 2.
_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def check_not_state_dict(source: object) -> None:
    """Raise an ArgumentTypeError if `source`, which should specify an agent, is a mapping."""
    if isinstance(source, Mapping):
        raise ArgumentTypeError(
            f"a state dict does not specify an agent's architecture, got {type(source).__name__}; "
            f"import a Growing NCA rule with {_IMPORT_CALL.format('state_dict')}"
        )


def check_not_foreign_file(path: Path) -> None:
    """Raise a ValueError if `path` is a torch checkpoint, or a foreign safetensors file. Nothing is unpickled."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            format_name = (file.metadata() or {}).get("format")
    except (safetensors.SafetensorError, OSError):
        if not _is_torch_file(path):
            return  # The reader of agent files reports the cause.
        description = "a torch checkpoint"
        reader = "torch.load(path, map_location='cpu', weights_only=True)"
    else:
        if str(format_name).startswith("nca-"):
            return
        description = f"a safetensors file, but its format is {format_name!r}"
        reader = "safetensors.torch.load_file(path)"
    raise ValueError(
        f"cannot read {str(path)!r} as nca-agent: it is {description}; "
        f"import a Growing NCA rule with {_IMPORT_CALL.format(reader)}"
    )


def _is_torch_file(path: Path) -> bool:
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return True
    with path.open("rb") as file:
        if file.read(len(_LEGACY_TORCH_MAGIC)) == _LEGACY_TORCH_MAGIC:
            return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False
