"""Convert the manual's LaTeX to MathML at build time, so that equations need no script and no web font."""

import html
import re

from latex2mathml.converter import convert

# The output of pymdownx.arithmatex for `$...$` (span) and `$$...$$` (div). It does not mark text inside code.
_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# latex2mathml copies an unknown command, or an alignment character that it cannot interpret, into its output.
_UNCONVERTED = re.compile(r"\\[A-Za-z]+|>&<")


def render_equations(page_html: str) -> str:
    """Replace each marked equation in `page_html` with MathML.

    Raises:
        ValueError: if an equation uses LaTeX that latex2mathml does not support.
    """
    return _EQUATION.sub(_render_equation, page_html)


def _render_equation(match: re.Match[str]) -> str:
    tag, latex = match[1], html.unescape(match[2]).strip()
    # latex2mathml knows the `aligned` environment only as `align*`, and keeps the backslash of `\_` in `\text`.
    mathml = convert(latex.replace("{aligned}", "{align*}"), display="block" if tag == "div" else "inline")
    mathml = mathml.replace(r"\_", "_")
    # MathML stretches a norm bar by default. LaTeX does so only after `\left` or `\right`.
    mathml = mathml.replace("<mo>&#x02016;</mo>", '<mo stretchy="false">&#x02016;</mo>')
    if unconverted := _UNCONVERTED.search(mathml):
        raise ValueError(f"cannot convert {unconverted[0]!r} to MathML in the equation {latex!r}")
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'
