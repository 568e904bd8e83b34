"""The HTML output that all reports share."""

from . import page


class BaseReport:
    """A report that renders as a page and in a notebook. Subclasses define `title` and `_render_sections`."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    def _render_sections(self) -> list[str]:
        raise NotImplementedError

    def _render_page(self) -> bytes:
        return page.render_page(self.title, self._render_sections())

    def _repr_html_(self) -> str:
        return "\n".join([page.render_heading(self.title), *self._render_sections()])
