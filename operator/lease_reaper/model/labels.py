"""Ray's label selectors, which limit a request to the nodes that have certain labels."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Ray gives every node this label, with the node's id as its value.
NODE_ID_LABEL = "ray.io/node-id"
_LIST = re.compile(r"in\((.*)\)", re.IGNORECASE | re.DOTALL)


class LabelRule(NamedTuple):
    """One condition on one label: its value is one of `values`, or is none of them."""

    key: str
    values: tuple[str, ...]
    negated: bool = False

    @classmethod
    def parse(cls, key: str, text: str) -> "LabelRule":
        """Parse `a`, `!a`, `in(a,b)` or `!in(a,b)`. Like Ray, keep a space after a comma."""
        value = text.removeprefix("!")
        listed = _LIST.fullmatch(value)
        values = listed[1].split(",") if listed else [value]
        return cls(key, tuple(sorted(set(values))), text.startswith("!"))

    def allows(self, labels: Mapping[str, str]) -> bool:
        """A node that lacks the label passes a negated rule."""
        return (labels.get(self.key) in self.values) != self.negated

    def __str__(self) -> str:
        value = self.values[0] if len(self.values) == 1 else f"in({','.join(self.values)})"
        return f"{self.key}={'!' * self.negated}{value}"


# A node must pass every rule of a selector.
Selector = tuple[LabelRule, ...]
# A request's selector, followed by its fallbacks. A node must match one of them, if there are any.
Selectors = tuple[Selector, ...]


def parse_selector(rules: Mapping[str, str]) -> Selector:
    return tuple(sorted(LabelRule.parse(key, text) for key, text in rules.items()))


def any_of(*selectors: Selector) -> Selectors:
    """An empty selector matches every node, which makes the others needless."""
    return selectors if all(selectors) else ()


def matches(selectors: Selectors, labels: Mapping[str, str]) -> bool:
    return not selectors or any(all(rule.allows(labels) for rule in each) for each in selectors)


def describe_selectors(selectors: Selectors) -> str:
    return " or ".join(" and ".join(map(str, each)) for each in selectors)
