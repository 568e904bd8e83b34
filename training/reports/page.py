"""Self-contained HTML pages. Each function escapes the text that it is given."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from nca_envs.frames import Frame

from .frames import encode_gif
from .tables import Table

REPORT_FILE = "report.html"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #282838; max-width: 1080px; margin: 2em auto; padding: 0 1em }
body { overflow-wrap: break-word }
h1 { overflow-wrap: anywhere } h2 { margin-top: 1.8em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #e2e2ea }
th:first-child, td:first-child { text-align: left; position: sticky; left: 0; max-width: 40vw; background: #fff }
img { max-width: 100% }
iframe { max-height: 95vh }
/* A shadow at the right edge shows that a table has more columns. The first gradient covers it at the last column. */
.scroll { background: linear-gradient(#fff, #fff) right / 16px 100% no-repeat local,
  linear-gradient(to left, #0003, #0000) right / 16px 100% no-repeat }
@media (max-width: 600px) {
  body { margin: 1em auto } h1 { font-size: 1.5em } h2 { font-size: 1.25em }
  table { font-size: 13px } th, td { padding: .25em .45em }
}
"""
# Browsers break a line at the sign of an exponent.
_SCIENTIFIC_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*e[-+]\d+")


def render_page(title: str, sections: Iterable[str]) -> bytes:
    """Return an HTML document. `sections` are outputs of this module's other `render_*` functions."""
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *sections])
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>{body}</html>'.encode()


def render_heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def render_paragraph(text: str) -> str:
    return f"<p>{_format_text(text)}</p>"


def _format_text(text: str) -> str:
    """Return `text` escaped, with line breaks disabled inside its numbers."""
    return _SCIENTIFIC_NUMBER.sub(r'<span style="white-space: nowrap">\g<0></span>', escape(text))


def render_table(table: Table) -> str:
    """Return a heading and a table, which scrolls horizontally if it is wider than the page."""

    def format_row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_format_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(format_row(cells, "td") for cells in table.rows)
    content = f"<table>{format_row(table.header, 'th')}{rows}</table>"
    # The style is inline because a notebook does not load the page's style sheet.
    return f'{render_heading(table.title)}<div class="scroll" style="overflow-x: auto">{content}</div>'


def encode_figure(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def render_chart(figure: Figure, description: str) -> str:
    return render_image("png", encode_figure(figure), description)


def render_animation(frames: Sequence[Frame], description: str) -> str:
    return render_image("gif", encode_gif(frames), description)


def render_image(image_format: str, content: bytes, description: str) -> str:
    url = f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
    return f'<p><img alt="{escape(description)}" src="{url}"></p>'


def render_iframe(html: str, description: str) -> str:
    """Return the document `html` in a sandboxed iframe, whose scripts cannot access the parent page."""
    style = "width: 100%; max-width: 600px; height: 660px; border: 0"
    attributes = f'title="{escape(description)}" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{escape(html)}"></iframe>'
