"""The page's style sheet and script, and the policy that lets a browser run only those two.

Both are inlined, so that the served page and the file are the same document. They are ASCII, so
that their hashes hold in any encoding.
"""

import base64
import hashlib
from importlib.resources import files


def _read(*names: str) -> str:
    folder = files("lease_reaper.page") / "static"
    return "".join((folder / name).read_text(encoding="ascii") for name in names)


def _source(text: str) -> str:
    """The policy's name for one inline element, which is the hash of its text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


STYLE = _read("theme.css", "layout.css", "views.css")
SCRIPT = _read("page.js")
# The one image is the tab's icon.
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_source(STYLE)}; script-src {_source(SCRIPT)}; "
    "img-src data:; form-action 'self'; base-uri 'none'"
)
