"""`Table`: renders rows of text for a terminal and for HTML."""

from tabulate import tabulate


class Table(list[tuple[str, ...]]):
    """Rows of text, the header first. `str()` aligns them; a report or a notebook gets HTML.

    Example:
        >>> print(Table([("member", "weight"), ("cnn", "0.250")]))
        member      weight
        --------  --------
        cnn          0.250
    """

    def __str__(self) -> str:
        return self._render_table("simple")

    def _repr_html_(self) -> str:
        return self._render_table("html")  # This format escapes every cell.

    __html__ = _repr_html_

    def _render_table(self, table_format: str) -> str:
        header, *rows = self
        alignment = ["left"] + ["right"] * (len(header) - 1)
        return tabulate(rows, header, table_format, disable_numparse=True, colalign=alignment)
