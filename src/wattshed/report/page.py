"""Self-contained HTML pages: no script, nothing fetched, light and dark.

Plain strings are always escaped. Only `Html`, which these functions return, passes as markup.
"""

from base64 import b64encode
from collections.abc import Collection, Iterable, Sequence
from html import escape

from wattshed.model.text import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --paper: #fff;
  --panel: #f3f5f8; --rule: #dde2ea; --accent: #2f7ed8; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa5b6; --paper: #14181f;
  --panel: #1e242e; --rule: #323b49; } }
body { margin: 0 auto; padding: 2rem 1.25rem 4rem; max-width: 64rem; color: var(--ink);
  background: var(--paper); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0 0 .25rem; }
h2 { font-size: 1.15rem; margin: 2.25rem 0 .5rem; }
.faint, figcaption, dt { color: var(--faint); font-size: .9rem; }
.callout { background: var(--panel); border-left: 4px solid var(--accent); padding: .6rem 1rem; }
dl { display: flex; flex-wrap: wrap; gap: .75rem; }
dl div { background: var(--panel); border-radius: 6px; padding: .6rem 1rem; min-width: 6rem; }
dd { margin: 0; font-size: 1.35rem; font-weight: 600; }
figure { margin: 1rem 0; overflow-x: auto; }
figure svg { width: 100%; height: auto; }
figure .narrow { display: none; min-width: 21rem; max-width: 32rem; }
.keys { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: .9rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid var(--rule);
  overflow-wrap: normal; }
th { color: var(--faint); font-weight: 600; font-size: .85rem; vertical-align: bottom; }
tfoot td { font-weight: 600; border-bottom: none; }
details { margin: 1rem 0; }
summary { cursor: pointer; font-weight: 600; padding: .25rem 0; }
a { color: var(--accent); font-size: .9rem; }
li { margin: .2rem 0; }
svg text { pointer-events: none; }
.hover:hover { opacity: .7; }
.right { text-align: right; }
td.right { white-space: nowrap; }
td.long { overflow-wrap: anywhere; min-width: 6rem; }
:target { background: var(--panel); outline: 2px solid var(--accent); scroll-margin-top: 30vh; }
@media (min-width: 821px) { .dense th, .dense td { font-size: .8rem; padding-inline: .3rem; } }
@media (max-width: 820px) {
  body { padding: 1.25rem .75rem 3rem; }
  figure .wide, .cards thead, .cards td:empty { display: none; }
  figure .narrow, .cards table, .cards tbody, .cards tfoot { display: block; }
  dl div { flex: 1 1 8rem; }
  th, td { padding: .3rem; }
  .cards tr { display: flex; flex-wrap: wrap; gap: .2rem 1rem; padding: .6rem 0;
    border-bottom: 1px solid var(--rule); }
  .cards td { border: none; padding: 0; text-align: left; overflow-wrap: anywhere; }
  .cards td::before { content: attr(data-heading); display: block; color: var(--faint);
    font-size: .8rem; font-weight: 400; }
  .cards td.name { order: -1; width: 100%; font-weight: 600; }
}
"""
_LONG_CELL = 20  # Characters, past which it may break anywhere.
# Past so many columns, or characters of figures in a row, a phone shows each row as a card.
_MOST_COLUMNS, _WIDEST_FIGURES = 4, 28
_MOST_ROOMY_COLUMNS = 11  # Past that, smaller type and less padding keep the last on the page.


class Html(str):
    """Text that is already markup."""


def render_page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"{element('title', title)}\n<style>{_STYLE}</style>\n</head>\n"
        f"{element('body', element('h1', title), *parts)}\n</html>\n"
    )


def element(tag: str, *children: str, css: str = "", **attributes: str) -> Html:
    inside = "".join(c if isinstance(c, Html) else escape(printable(c)) for c in children)
    given = {"class": css, **{name.replace("_", "-"): x for name, x in attributes.items()}}
    written = "".join(f' {name}="{escape(printable(x))}"' for name, x in given.items() if x)
    return Html(f"<{tag}{written}>{inside}</{tag}>")


def heading(text: str) -> Html:
    return element("h2", text)


def paragraph(text: str, *, faint: bool = False) -> Html:
    return element("p", text, css="faint" if faint else "")


def callout(text: str) -> Html:
    """The sentence that a reader came for."""
    return element("p", text, css="callout")


def bullets(items: Iterable[str]) -> Html:
    return element("ul", *(element("li", item) for item in items))


def folded(title: str, *children: str, opened: bool = False) -> Html:
    """A part that the reader opens and closes."""
    return element("details", element("summary", title), *children, open="open" * opened)


def download(text: str, file_name: str, csv: str) -> Html:
    """A link to a file that the page carries within it."""
    address = f"data:text/csv;charset=utf-8;base64,{b64encode(csv.encode()).decode()}"
    return element("p", element("a", text, download=file_name, href=address))


def tiles(figures: Iterable[tuple[str, str]]) -> Html:
    """Headline figures, each a label and a value."""
    return element("dl", *(element("div", element("dt", k), element("dd", v)) for k, v in figures))


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    right: Collection[str] = (),
    *,
    total: bool = False,
    named: str | None = None,
) -> Html:
    """The same arguments as `table.render_table` takes. With `total`, the last row is a sum.

    The column `named` heads each card on a phone. By default it is the first that is text.
    """
    rows = list(rows)
    named = named or next((name for name in header if name not in right), header[0])
    figures = [n for n, name in enumerate(header) if name in right]
    width = max((sum(len(row[n]) for n in figures) for row in rows), default=0)
    is_wide = len(header) > _MOST_COLUMNS or width > _WIDEST_FIGURES

    def cell(name: str, text: str) -> Html:
        styles = {"right": name in right, "name": name == named, "long": len(text) > _LONG_CELL}
        css = " ".join(style for style, applies in styles.items() if applies)
        return element("td", text, css=css, data_heading="" if name == named else name)

    lines = [element("tr", *map(cell, header, row)) for row in rows]
    foot = [element("tfoot", lines.pop())] if total else []
    head = element("tr", *(element("th", name, css="right" * (name in right)) for name in header))
    whole = element("table", element("thead", head), element("tbody", *lines), *foot)
    css = "table" + " cards" * is_wide + " dense" * (len(header) > _MOST_ROOMY_COLUMNS)
    return element("div", whole, css=css)
