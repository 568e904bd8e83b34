"""The settings of a tissue. Every BraiNCA policy accepts them in `policy_kwargs`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import ArrayLike
from torch import nn

from nca_envs.checks import check_choice, check_float, check_int
from nca_envs.errors import ArgumentTypeError

from .wiring import DEFAULT_EDGES

FUSIONS = ("concat", "sum")
INPUT_SCALINGS = ("linear", "sqrt")


@dataclass(frozen=True, kw_only=True)
class TissueSettings:
    """A tissue's structure and cell. An SB3 zip stores only passed values, so the defaults are part of its format.

    Attributes:
        region_size: the side length of each action's square of cells.
        layout: "grid", "t", "interleaved", "far", or a 2-D map of region indices. In a map, −1 is no cell, −2 a relay
            cell, and −3 a sensor cell. Neither of those votes.
        roles: whether each cell receives its region as an input. By default only in the interleaved layout, where the
            region is hard to infer from the position.
        neighbourhood: 3 or 5.
        long_range: False, "patch" (or True), "scale-free", "random", "learned", or (target, source) cell index pairs.
        edges: the maximum number of incoming long-range edges per cell in a named wiring.
        sensors: None gives the whole observation to every cell, and a fraction or a 2-D boolean map to some cells.
            "scattered" gives each cell one feature, and a map of shape (rows, columns, features) gives any cell any
            features. With these two, a cell also receives a tag that identifies its features. If the layout has sensor
            cells, None, a fraction and "scattered" apply only to those.
        input_scaling: "linear" passes the observation features to the cells unchanged. "sqrt" maps each feature x to
            x ÷ √(|x| + 0.1), which amplifies small values and compresses large ones.
        lesion: the indices of removed cells.
        channels: the size of a cell's state.
        message_size: the number of channels that other cells receive. The rest are private. By default, all.
        fusion: how the long-range signal joins the local one: "concat" or "sum".
        inner_steps: cell updates per env step.
        update_rate: the probability that a cell updates in an inner step. See `AsyncUpdateMask`.
        cell: a custom module class that replaces the message MLP, the GRU and the refinement. See `CustomCell`.
    """

    region_size: int = 8
    layout: str | ArrayLike = "grid"
    roles: bool | None = None
    neighbourhood: int = 3
    long_range: bool | str | ArrayLike = False
    edges: int = DEFAULT_EDGES
    sensors: float | str | ArrayLike | None = None
    input_scaling: str = "linear"
    lesion: Sequence[int] = ()
    channels: int = 12
    message_size: int | None = None
    fusion: str = "concat"
    inner_steps: int = 3
    update_rate: float = 1.0
    cell: Callable[[int, int], nn.Module] | None = None

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the settings contained in `keywords`. The structure is validated later, when the tissue is built.

        Raises:
            ValueError: a setting of the cell is out of range.
        """
        raw = cls(**{name: value for name, value in keywords.items() if name in SETTING_NAMES})
        if raw.cell is not None and (isinstance(raw.cell, nn.Module) or not callable(raw.cell)):
            raise ArgumentTypeError(
                f"`cell` must be a module class, called as cell(inputs, channels), got {raw.cell!r}"
            )
        is_interleaved = isinstance(raw.layout, str) and raw.layout == "interleaved"
        roles = is_interleaved if raw.roles is None else bool(check_choice("roles", raw.roles, (False, True)))
        return dataclasses.replace(
            raw,
            roles=roles,
            input_scaling=check_choice("input_scaling", raw.input_scaling, INPUT_SCALINGS),
            lesion=list(raw.lesion),
            channels=check_int("channels", raw.channels, 1, 256),
            fusion=check_choice("fusion", raw.fusion, FUSIONS),
            inner_steps=check_int("inner_steps", raw.inner_steps, 1, 256),
            update_rate=check_float("update_rate", raw.update_rate, 0, 1, above=True),
        )


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(TissueSettings))
