"""What the reader has chosen to see. All of it is in the URL, so a link or a reload keeps it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self
from urllib.parse import urlencode

# Each entry of these fields is a parameter of its own, such as price.H100=3.50.
_MAPPINGS = ("page", "price")
_MOST_CHARACTERS = 320


@dataclass(frozen=True)
class View:
    """The parameters of the URL's query. An empty one has its default."""

    # fleet, cluster or usage.
    view: str = ""
    # NAMESPACE/NAME.
    cluster: str = ""
    namespace: str = ""
    team: str = ""
    model: str = ""
    state: str = ""
    # The words to search for.
    q: str = ""
    sort: str = ""
    # By the name of a list, the number of the page that is shown.
    page: Mapping[str, str] = field(default_factory=dict)
    # The anchor of a row that must be shown, and be open.
    open: str = ""
    # As the flags of `usage`.
    since: str = ""
    by: str = ""
    # By model.
    price: Mapping[str, str] = field(default_factory=dict)
    theme: str = ""

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        given = {name: value.strip()[:_MOST_CHARACTERS] for name, value in query.items()}
        values: dict[str, Any] = {name: given[name] for name in _TEXTS if name in given}
        for name, value in given.items():
            mapping, _, key = name.partition(".")
            if mapping in _MAPPINGS and value:
                values.setdefault(mapping, {})[key] = value
        return cls(**values)

    @property
    def parameters(self) -> dict[str, str]:
        texts = {name: value for name in _TEXTS if (value := getattr(self, name))}
        entries = ((name, *item) for name in _MAPPINGS for item in getattr(self, name).items())
        return texts | {f"{name}.{key}": value for name, key, value in entries}

    @property
    def query(self) -> str:
        return "?" + urlencode(self.parameters, safe="/", errors="replace")

    @property
    def anchor(self) -> str:
        """The id of this view's section in a file that holds every view."""
        if self.view == "cluster":
            return anchor("cluster", self.cluster)
        return f"usage-{self.by or 'team'}" if self.view == "usage" else "fleet"

    def changed(self, **changes: Any) -> Self:
        """The same view with another filter or order, which starts at the first page again."""
        return replace(self, **{"page": {}, "open": "", **changes})

    def at_page(self, name: str, number: int) -> Self:
        return self.changed(page={**self.page, name: str(number)})

    def going_to(self, view: str, **changes: Any) -> Self:
        """Another view. It keeps the choices that cannot hide what the reader has clicked on."""
        cleared = dict.fromkeys(("cluster", "model", "state", "q", "sort"), "")
        return self.changed(**{**cleared, "view": view, **changes})

    def matches(self, *texts: str | None) -> bool:
        """Whether each word of the search is in one of these texts."""
        if not self.q:
            return True
        searched = " ".join(filter(None, texts)).casefold()
        return all(word in searched for word in self.q.casefold().split())


_TEXTS = tuple(each.name for each in fields(View) if each.name not in _MAPPINGS)


def anchor(kind: str, *identity: object) -> str:
    """An element's id, which stays the same between refreshes and has no text from a cluster."""
    return f"{kind}-{hashlib.blake2s(ascii(identity).encode(), digest_size=6).hexdigest()}"
