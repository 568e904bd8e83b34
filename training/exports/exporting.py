"""`live` and `export`: an agent in a form that runs without Python."""

from pathlib import Path
from typing import Any

from nca_envs.checks import check_choice
from nca_envs.storage import write_atomically
from nca_policies.env_config import EnvConfig

from ..browser.cell_programs import check_built_in
from ..browser.live_page import LivePage, make_live_page
from ..evaluation import agents
from ..runs.run_directory import PathLike

# A rule that records no env, such as the Growing NCA article's, grows from a seed on this env's grid.
_DEFAULT_ENV_ID = "NCA/Regrow-v0"


def live(
    agent: agents.AgentSource,
    *,
    env: agents.EnvSource | None = None,
    rule: Any = None,
    title: str | None = None,
    notes: str = "",
    **env_kwargs: Any,
) -> LivePage:
    """Return a web page that runs a rule live. It needs no server and no network.

    Args:
        agent: a built-in 2-D rule, in any form that `evaluate` takes.
        env: another id or task than the one that it was trained on.
        rule: the class, if the file holds a custom rule.
        title: the heading. By default, the agent's name.
        notes: text to show under it.
        **env_kwargs: overrides of the env's kwargs, such as `torus=True`.

    Raises:
        ValueError: if the agent, its task or its physics is not one that the page can run.
    """
    resolved = agents.resolve_agent(agent, env=env, rule=rule, **env_kwargs)
    policy = check_built_in(resolved.policy)
    if resolved.env_config.env_id is None:
        default_env = EnvConfig(_DEFAULT_ENV_ID, {"channels": policy.state_channels, "torus": policy.torus})
        resolved = agents.resolve_agent(resolved, env=default_env, **env_kwargs)
    env_config = resolved.env_config.with_fallback_damage()  # On the page, only the visitor causes damage.
    title = Path(resolved.name).name if title is None else title
    return make_live_page(resolved.policy, env_config, title=title, notes=notes)


def export(
    agent: agents.AgentSource,
    out: PathLike,
    *,
    env: agents.EnvSource | None = None,
    rule: Any = None,
    title: str | None = None,
    notes: str = "",
    **env_kwargs: Any,
) -> Path:
    """Write a live web page or an ONNX model, replacing any file at `out`. Return the path.

    Args:
        agent: a rule or a policy, in any form that `evaluate` takes. A page needs a built-in 2-D rule.
        out: a file that ends in .html or .onnx.
        env, rule, **env_kwargs: as for `live`. `rule` may also be the class of a custom policy.
        title, notes: as for `live`. They apply only to a page.

    Raises:
        ValueError: if the agent cannot be exported in that format.
    """
    path = Path(out).expanduser()
    if check_choice("the suffix of `out`", path.suffix.lower(), (".html", ".onnx")) == ".html":
        return live(agent, env=env, rule=rule, title=title, notes=notes, **env_kwargs).save(path)
    if title is not None or notes:
        raise ValueError(f"`title` and `notes` are for a page and must be unset for ONNX, got {title!r} and {notes!r}")
    from .onnx_model import to_onnx  # Deferred: the ONNX libraries take a second to import.

    model = to_onnx(agents.resolve_agent(agent, env=env, rule=rule, **env_kwargs))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model)
    return path
