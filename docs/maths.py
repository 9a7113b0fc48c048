"""Turn the manual's TeX into MathML as it is built, so that it reads offline."""

import html
import re

from latex2mathml.converter import convert

FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def on_page_content(page_html: str, **_: object) -> str:
    def render(match: re.Match) -> str:
        tag, tex = match.groups()
        if tag == "span":
            return convert(html.unescape(tex))
        formula = convert(html.unescape(tex), display="block")
        return f'<p style="overflow-x: auto; padding: 0.3em 0">{formula}</p>'

    return FORMULA.sub(render, page_html)
