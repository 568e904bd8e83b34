"""The command line shows the keywords in library errors as flags."""

import pytest

from nca_training.cli.commands import parse_command
from nca_training.cli.flags import replace_keywords_with_flags


@pytest.mark.parametrize(
    ("line", "message", "expected"),
    [
        ("train grow", "pass `out` or `resume`", "pass --out or --resume"),
        ("train grow", "`pool_size` must be positive", "--pool-size must be positive"),
        ("leaderboard add random", "pass `env`", "pass --env"),
        ("demo", "`resume` is no option of demo", "`resume` is no option of demo"),
        ("evaluate random", "`agent` is positional", "`agent` is positional"),
        ("demo", "the run's `out` and `seed`'s `out`", "the run's --out and --seed's --out"),
    ],
)
def test_replace_keywords_with_flags_covers_only_options(line, message, expected):
    assert replace_keywords_with_flags(message, parse_command(line.split())) == expected


@pytest.mark.parametrize("value", ["`out`", "it's `out`", "'\" `out`", "`out`\\", ("a", "`out`")])
def test_replace_keywords_with_flags_keeps_quoted_values(value):
    actual = replace_keywords_with_flags(f"`seed` got {value!r}; pass `out`", parse_command(["demo"]))
    assert actual == f"--seed got {value!r}; pass --out"


def test_cli_error_names_flag_and_keeps_path(nca, tmp_path):
    (tmp_path / "`out`" / "file").mkdir(parents=True)
    with pytest.raises(SystemExit, match=r"directory '`out`' .* as --out$"):
        nca("substrate --out '`out`'")
