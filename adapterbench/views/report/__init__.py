"""A report, in the format that its file's extension names."""

import pkgutil
from pathlib import Path

from adapterbench.comparison.leaderboards import Leaderboards
from adapterbench.errors import InputError
from adapterbench.files import write_atomically
from adapterbench.views.studies import ViewOf

# Each renderer is imported on use, since only two of them need the chart libraries.
_FORMATS = {
    **dict.fromkeys([".html", ".htm"], "page:render"),
    **dict.fromkeys([".md", ".markdown"], "plain:as_markdown"),
    ".csv": "plain:as_csv",
    ".svg": "page:leading_chart",
}


def require_format(path: Path) -> str:
    """Returns the renderer for the path's extension, as "module:function", or raises."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--output {path}: name a .html, .md, .csv or .svg file.")
    return _FORMATS[path.suffix.lower()]


def write_report(leaderboards: Leaderboards, path: Path, view_of: ViewOf) -> None:
    render = pkgutil.resolve_name(f"{__name__}.{require_format(path)}")
    text = render(leaderboards, view_of)
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"--output {path}: cannot be written: {error.strerror}.") from None
