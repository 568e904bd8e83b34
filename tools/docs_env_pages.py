"""Generate the Markdown page of an env id from the Gymnasium registry and the env class's docstring."""

import inspect
import re
from pathlib import Path

import gymnasium as gym
from markdown.extensions.toc import slugify

import nca_envs
from nca_envs.episode_env import get_time_limit

INDEX_PATH = Path(__file__).parents[1] / "docs" / "envs" / "index.md"
DOCSTRING_HEADINGS = (
    "Description",
    "Action Space",
    "Observation Space",
    "Rewards",
    "Starting State",
    "Episode End",
    "Arguments",
)


def get_page_stem(env_id: str) -> str:
    """Return the file stem of an id's page: "grow-v0" for "NCA/Grow-v0"."""
    return env_id.partition("/")[2].lower()


def read_index_rows() -> dict[str, dict[str, str]]:
    """Return the rows of the table in docs/envs/index.md, by env id and then by column name."""
    lines = re.findall(r"^\| (.*) \|$", INDEX_PATH.read_text("utf-8"), re.MULTILINE)
    columns, _, *rows = (line.split(" | ") for line in lines)
    return {row[0].strip("`"): dict(zip(columns, row, strict=True)) for row in rows}


def link_env_ids(markdown: str) -> str:
    """Link each id that starts a table row to its page."""
    row_start = re.compile(r"^\| `(NCA/[^`]+)`", re.MULTILINE)
    return row_start.sub(lambda match: f"| [`{match[1]}`]({get_page_stem(match[1])}.md)", markdown)


def collect_sections(env_class: type) -> dict[str, str]:
    """Return the `## ` sections of a class's docstring by heading, inheriting those that it omits.

    The text before the first heading is the section "Description".
    """
    sections: dict[str, str] = {}
    for cls in reversed(env_class.__mro__):
        if cls.__doc__:
            parts = re.split(r"^## (.+)$", inspect.cleandoc(cls.__doc__), flags=re.MULTILINE)
            sections |= zip(["Description", *parts[1::2]], map(str.strip, parts[::2]), strict=True)
    return sections


def render_env_page(env_id: str, frames_html: str = "") -> str:
    """Return the page of `env_id`, with `frames_html` under its summary.

    A heading for which the env class has no docstring section is omitted.
    """
    spec, row = gym.spec(env_id), read_index_rows()[env_id]
    with gym.make(env_id) as env:
        sections = collect_sections(type(env.unwrapped))
        properties = {
            "Make": f'`gymnasium.make("nca_envs:{env_id}")`',
            "Action space": f"`{env.action_space}`",
            "Observation space": f"`{env.observation_space}`",
            "Time limit": f"{get_time_limit(env)} steps",
            "Registered kwargs": _format_kwargs(spec.kwargs) or "none",
            "Guide": row["guide"],
            "Leaderboard": f"[{env_id}](../results/leaderboards/index.md#{slugify(env_id, '-')})",
        }
    table = "\n".join(["| property | value |", "| --- | --- |", *(f"| {k} | {v} |" for k, v in properties.items())])
    blocks = [f"# {env_id}", row["task"], frames_html, table]
    for heading in DOCSTRING_HEADINGS:
        if heading in sections:
            blocks += [f"## {heading}", _link_public_names(sections[heading])]
    blocks += ["## Version History", _render_version_history(spec)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_kwargs(kwargs: dict[str, object]) -> str:
    return ", ".join(f"`{name}={value!r}`" for name, value in kwargs.items())


def _link_public_names(markdown: str) -> str:
    """Link each public name of `nca_envs` in backticks to the API reference, if it has an entry there."""
    public_name = re.compile(rf"`({'|'.join(vars(nca_envs)['__all__'])})`")
    return public_name.sub(r'<autoref identifier="nca_envs.\1" optional>`\1`</autoref>', markdown)


def _render_version_history(spec: gym.envs.registration.EnvSpec) -> str:
    """List the registered versions of the env, newest first, with the kwargs that each one changed."""
    versions = [version for version in map(gym.spec, nca_envs.ENV_IDS) if version.name == spec.name]
    lines: list[str] = []
    previous_kwargs = None
    for version in sorted(versions, key=lambda version: version.version or 0):
        if previous_kwargs is None:
            change = "initial version"
        else:
            changed_kwargs = {name: v for name, v in version.kwargs.items() if (name, v) not in previous_kwargs.items()}
            change = f"sets {_format_kwargs(changed_kwargs)}"
        lines.insert(0, f"- [v{version.version}]({get_page_stem(version.id)}.md): {change}.")
        previous_kwargs = version.kwargs
    return "\n".join(lines)
