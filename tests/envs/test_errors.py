"""The specific error types for invalid arguments and missing files."""

from pathlib import Path

import numpy as np
import pytest

from nca_envs import MorphTask, PatternTask, PictureTask, load_target, load_voxels
from nca_envs.checks import check_array, check_choice, check_float, check_int
from nca_envs.errors import ArgumentTypeError, MissingFileError
from nca_envs.storage import read_document


@pytest.mark.parametrize(
    ("check", "value", "constraint", "error_type", "message"),
    [
        (check_int, 1.0, (0, 3), ArgumentTypeError, "an integer from 0 to 3, got 1.0"),
        (check_int, True, (0, 3), ArgumentTypeError, "an integer from 0 to 3, got True"),
        (check_int, np.int64(4), (0, 3), ValueError, "an integer from 0 to 3, got 4"),
        (check_float, "1", (0, 1), ArgumentTypeError, "a number from 0 to 1, got '1'"),
        (check_float, np.nan, (0, 1), ValueError, "a number from 0 to 1, got nan"),
        (check_choice, [1], (("a", "b"),), ArgumentTypeError, "one of 'a', 'b', got [1]"),
        (check_choice, "no", ((False, True),), ArgumentTypeError, "one of False, True, got 'no'"),
        (check_choice, "c", (("a", "b"),), ValueError, "one of 'a', 'b', got 'c'"),
        (check_array, None, ((2,),), ArgumentTypeError, "numbers of shape (2,), got object of shape ()"),
        (check_array, [1.0], ((2,),), ValueError, "numbers of shape (2,), got float64 of shape (1,)"),
        (check_array, [1, np.inf], ((2,),), ValueError, "finite, got infinity at (1,)"),
    ],
)
def test_check_error_has_specific_type_and_message(check, value, constraint, error_type, message):
    with pytest.raises(ValueError, match="must be") as raised:
        check("x", value, *constraint)
    assert raised.type is error_type
    assert str(raised.value) == f"`x` must be {message}"


@pytest.mark.parametrize("name", ["physics", "objective", "target"])
def test_task_argument_of_wrong_type_raises_type_error(name):
    with pytest.raises(ArgumentTypeError, match=f"`{name}` must be"):
        MorphTask(**{name: 3})


@pytest.mark.parametrize(
    "load",
    [
        load_target,
        load_voxels,
        lambda path: PictureTask(target=path),
        lambda path: PatternTask(target=path),
        lambda path: read_document(Path(path), "a format", 1),
    ],
)
def test_missing_file_raises_missing_file_error(load, tmp_path):
    with pytest.raises(MissingFileError, match="absent"):
        load(tmp_path / "absent")
