"""`nca list`."""

from dataclasses import dataclass

from .. import shipped
from ..recipes import RECIPES
from ..reports.tables import Table
from ..substrate.settings import PRESETS
from .base import Command


@dataclass(frozen=True)
class List(Command):
    """List the envs, targets, damage families, recipes and pretrained agents. Example: nca list"""

    def run(self, explicit_options: frozenset[str]) -> None:
        from .terminal import print_table

        for table in _make_tables():
            print_table(table)


def _make_tables() -> list[Table]:
    import gymnasium as gym

    from nca_envs.episode_env import get_time_limit
    from nca_envs.morphogenesis.damage import FAMILIES
    from nca_envs.morphogenesis.target import BUILT_IN
    from nca_envs.registration import ENV_IDS
    from nca_policies.serialization.agent_file import list_pretrained, read_record

    specs = map(gym.spec, ENV_IDS)  # Given an id with a later version, `gym.make` would warn.
    envs_by_id = {spec.id: gym.make(spec) for spec in specs}
    envs = [[env_id, str(env.observation_space.shape), str(get_time_limit(env))] for env_id, env in envs_by_id.items()]
    built_in = [
        ["targets", ", ".join(BUILT_IN)],
        ["damage families", ", ".join(FAMILIES)],
        ["substrate presets", ", ".join(PRESETS)],
        ["RL Zoo settings", str(shipped.ZOO)],
        ["reference leaderboards", str(shipped.LEADERBOARDS)],
    ]
    records = {name: read_record(path) for name, path in list_pretrained().items()}
    agents = [[name, str(record.env_id), record.training["recipe"]["name"]] for name, record in records.items()]
    return [
        Table("Environments", ["id", "observation", "steps"], envs),
        Table("Built in", ["kind", "names"], built_in),
        Table("Recipes", ["nca train", "trains"], [[name, recipe.description] for name, recipe in RECIPES.items()]),
        Table("Pretrained agents", ["name", "env", "recipe"], agents),
    ]
