"""MkDocs hooks that add the generated content: env pages, the gallery, the leaderboards and MathML."""

import contextlib
import io
import re
from pathlib import Path

import numpy as np
from docs_env_pages import get_page_stem, link_env_ids, render_env_page
from docs_math import render_equations
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from PIL import Image

from nca_envs import ENV_IDS
from nca_training import ResolvedAgent, film, live, resolve_agent

_ROOT = Path(__file__).parents[1]
_LIVE_DIRECTORY = "live/"
_FRAME_COUNT = 4


def on_config(config: MkDocsConfig) -> None:
    section = next(item["Environments"] for item in config.nav or () if "Environments" in item)
    section.extend(f"envs/{get_page_stem(env_id)}.md" for env_id in ENV_IDS)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    agents = _load_pretrained_agents()
    contents = _generate_live_pages(agents)
    for env_id in ENV_IDS:
        contents |= _generate_env_files(env_id, agents)
    for uri, content in contents.items():
        files.append(File.generated(config, uri, content=content))
    return files


def on_page_markdown(markdown: str, page: Page, files: Files, **_: object) -> str:
    match page.file.src_uri:
        case "gallery.md":
            return markdown + _render_gallery(files)
        case "envs/index.md":
            page.meta["hide"] = ["toc"]  # The page has no sections, and its table needs the width.
            return link_env_ids(markdown)
        case "results/leaderboards/index.md":
            return markdown + _render_leaderboards()
    return markdown


def on_page_content(html: str, **_: object) -> str:
    return render_equations(html)


def _load_pretrained_agents() -> dict[str, ResolvedAgent]:
    """Return the pretrained agents by name. Those trained by backpropagation score highest, so they come first."""
    paths = (_ROOT / "nca_policies" / "pretrained").glob("*.safetensors")
    ordered_paths = sorted(paths, key=lambda path: ("-bptt" not in path.stem, "regrow" not in path.stem, path.stem))
    return {path.stem: resolve_agent(path) for path in ordered_paths}


def _generate_live_pages(agents: dict[str, ResolvedAgent]) -> dict[str, str | bytes]:
    """Return the HTML of a live page for each 2-D rule, by URI."""
    contents: dict[str, str | bytes] = {}
    for name, agent in agents.items():
        with contextlib.suppress(ValueError):  # The agent is not a 2-D rule.
            live_page = live(agent, title=name, notes=f"Trained on {agent.env_config.env_id}.")
            contents[f"{_LIVE_DIRECTORY}{name}.html"] = live_page.html
    return contents


def _generate_env_files(env_id: str, agents: dict[str, ResolvedAgent]) -> dict[str, str | bytes]:
    """Return the page of `env_id` and evenly spaced frames of one episode, by URI."""
    stem = get_page_stem(env_id)
    name = next((name for name, agent in agents.items() if agent.env_config.env_id == env_id), "do-nothing")
    frames = film(agents.get(name, name), env=env_id, seed=0).frames
    contents: dict[str, str | bytes] = {}
    figures_html = ""
    for step in np.linspace(0, len(frames) - 1, _FRAME_COUNT, dtype=int):
        uri, buffer = f"frames/{stem}-{step}.png", io.BytesIO()
        Image.fromarray(frames[step]).save(buffer, "png")
        contents[f"envs/{uri}"] = buffer.getvalue()
        image_html = f'<img src="{uri}" alt="{env_id} at step {step}">'
        figures_html += f"<figure>{image_html}<figcaption>step {step}</figcaption></figure>"
    frames_html = f'<div class="env-frames">{figures_html}</div>\n\nOne episode of the agent `{name}`, with seed 0.'
    return contents | {f"envs/{stem}.md": render_env_page(env_id, frames_html)}


def _render_gallery(files: Files) -> str:
    uris = [file.src_uri for file in files if file.src_uri.startswith(_LIVE_DIRECTORY)]
    section = '\n## {name}\n\n<iframe class="live-page" src="{uri}" title="{name}" loading="lazy"></iframe>\n'
    return "".join(section.format(name=Path(uri).stem, uri=uri) for uri in uris)


def _render_leaderboards() -> str:
    """Concatenate the pages that `nca leaderboard build` wrote, with their headings one level lower."""
    boards = "\n".join(path.read_text("utf-8") for path in sorted(_ROOT.glob("leaderboards/*/README.md")))
    boards = re.sub(r"^#", "##", boards, flags=re.MULTILINE)
    # The JSON records that the entries link to are not part of the manual.
    boards = re.sub(r"\[([^\n]*?)\]\([^)]*\.json\)", r"\1", boards)
    return f'\n<div class="leaderboards" markdown>\n\n{boards}\n</div>\n'
