"""Reading a page as a visitor does, with no browser."""

import html
import re
from urllib.parse import urlencode


def words(page):
    assert page.status_code == 200, page.text
    return _text(page.text.partition("<main")[2])


def href(page, label, after=""):
    """Where the first link or button with this label leads, past the text `after`.

    A form's hidden fields are added to the address.
    """
    content = page.text.partition("<main")[2]
    controls = r'(?:<a [^>]*?href|<form [^>]*?action)="([^"]*)"[^>]*>(.*?)</(?:a|form)>'
    found = re.findall(controls, content[content.index(after) :], re.DOTALL)
    address, inner = next(control for control in found if _text(control[1]) == label)
    fields = urlencode(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', inner))
    return "&".join(filter(None, [html.unescape(address), fields]))


def _text(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", markup)).split())
