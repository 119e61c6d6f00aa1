"""Renders a template. Every string that the template prints is masked, made printable and escaped."""

import math
import re
import shlex

import jinja2
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.diff import DiffLexer

from ddprepro import __version__
from ddprepro.masking import Masker
from ddprepro.text import counted, format_ranks, one_line, printable


def _format_number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "not known"
    return f"{value:.{digits}g}" if math.isfinite(value) else "not finite"


def render_page(template: str, masker: Masker, **values: object) -> str:
    """Return a page as ASCII text, so that it is the same in a file and on a standard output of any encoding."""

    def clean(value: object) -> object:
        return masker.text(printable(value)) if isinstance(value, str) and not isinstance(value, Markup) else value

    def with_code(text: str) -> Markup:
        """Show the parts between backticks as code."""
        return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(clean(text)))))

    def highlight_diff(lines: list[str]) -> Markup:
        return Markup(highlight(str(clean("\n".join(lines))), DiffLexer(), HtmlFormatter(nowrap=True)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=clean,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(version=__version__)
    environment.filters.update(
        counted=counted,
        highlight_diff=highlight_diff,
        number=_format_number,
        one_line=one_line,
        ranks=format_ranks,
        shell=shlex.join,
        with_code=with_code,
    )
    return environment.get_template(template).render(values).encode("ascii", "xmlcharrefreplace").decode()
