"""The manual's generated content: the table of env ids, the page of each id, and equations."""

import re
from pathlib import Path

import gymnasium as gym
import markdown
import pytest
from mkdocs.config import load_config

from nca_envs import ENV_IDS
from nca_envs.episode_env import get_time_limit
from tools.docs_env_pages import collect_sections, link_env_ids, read_index_rows, render_env_page
from tools.docs_math import render_equations

FARAMA_HEADINGS = [
    "Description",
    "Action Space",
    "Observation Space",
    "Rewards",
    "Starting State",
    "Episode End",
    "Arguments",
    "Version History",
]


@pytest.fixture(scope="module")
def render_markdown():
    """Convert Markdown to HTML with the extensions in mkdocs.yml."""
    config = load_config(str(Path(__file__).parents[1] / "mkdocs.yml"), hooks=[], plugins=[])
    converter = markdown.Markdown(extensions=config.markdown_extensions, extension_configs=config.mdx_configs)
    return lambda text: render_equations(converter.reset().convert(text))


def test_index_lists_every_registered_id():
    assert list(read_index_rows()) == [env_id for env_id in gym.registry if env_id.startswith("NCA/")]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_index_row_matches_env(env_id):
    env, row = gym.make(env_id), read_index_rows()[env_id]
    expected = {
        "observation shape": str(env.observation_space.shape),
        "action shape": str(env.action_space.shape or env.action_space),
        "time limit": str(get_time_limit(env)),
    }
    assert {column: row[column] for column in expected} == expected


def test_link_env_ids_links_first_column():
    assert link_env_ids("| `NCA/Grow-v0` | x |") == "| [`NCA/Grow-v0`](grow-v0.md) | x |"


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_page_has_every_heading_with_text(env_id):
    assert re.findall(r"^## (.+)\n\n[^#\s]", render_env_page(env_id), re.MULTILINE) == FARAMA_HEADINGS


@pytest.mark.parametrize(
    "expected",
    ["`Box(-32.0, 32.0, (16, 72, 72), float32)`", "| 256 steps |", "`wound_step=128`", "index.md#ncaregrow-v0)"],
)
def test_env_page_shows_registered_properties(expected):
    assert expected in render_env_page("NCA/Regrow-v0")


def test_version_history_lists_changed_kwargs():
    history = render_env_page("NCA/Substrate-v1").partition("## Version History")[2]
    assert history.strip().splitlines() == [
        "- [v1](substrate-v1.md): sets `size=48`, `founders=0.5`, `budgets=[6, 12, 24, None]`, `blight_rate=0.15`.",
        "- [v0](substrate-v0.md): initial version.",
    ]


def test_collect_sections_inherits_omitted_sections():
    class Base:
        """Base description.

        ## Rewards
        Base rewards.

        ## Arguments
        Base arguments.
        """

    class Derived(Base):
        """Derived description.

        ## Rewards
        Derived rewards.
        """

    expected = {"Description": "Derived description.", "Rewards": "Derived rewards.", "Arguments": "Base arguments."}
    assert collect_sections(Derived) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The error $e_t$ falls.", "<msub><mi>e</mi><mi>t</mi></msub>"),
        ("$$\n\\frac{a}{b}\n$$", 'display="block"><mrow><mfrac>'),
        (r"$\lVert x \rVert$", '<mo stretchy="false">&#x02016;</mo><mi>x</mi>'),
        ("$a < b$", "<mo>&#x0003C;</mo>"),
        ("$$\n\\begin{aligned} a &= b \\\\ c &= d \\end{aligned}\n$$", "<mtable"),
        (r"$\text{fire\_rate}$", "<mtext>fire_rate</mtext>"),
    ],
)
def test_equation_renders_as_mathml(render_markdown, text, expected):
    assert expected in render_markdown(text)


@pytest.mark.parametrize("text", ["`$a$`", "```text\n$a$\n```"])
def test_dollar_signs_in_code_are_unchanged(render_markdown, text):
    assert "$a$" in render_markdown(text)


def test_unsupported_latex_command_raises(render_markdown):
    with pytest.raises(ValueError, match="unknowncommand"):
        render_markdown(r"$\unknowncommand x$")


@pytest.mark.parametrize("text", ["```python skip\nx = 1\n```", "- item\n\n    ```python\n    x = 1\n    ```"])
def test_fenced_block_renders_as_code(render_markdown, text):
    assert "<pre>" in render_markdown(text)
