"""Reads the page's HTML with no browser."""

import html
import re


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def figures(page):
    return dict(
        re.findall(r'data-state="(\w+)".*?class="figure[^>]*><span[^>]*>([^<]*)', page, re.S)
    )


def commands(page):
    return [text_of(each) for each in re.findall('class="command"><code>(.*?)</code>', page)]
