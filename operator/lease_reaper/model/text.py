"""Formats text for people. Names come from other people's code, and must stay plain text."""


def printable(text: str, limit: int = 200) -> str:
    """One line, with control and direction characters spelt out as escapes."""
    shown = text[: limit + 1]
    if not shown.isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def short(ray_id: str) -> str:
    """Enough of a node, worker or actor id to search a log for."""
    return ray_id[:12]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def and_others(count: int, noun: str) -> str:
    """A sentence to follow one that has described only the first of `count` things."""
    return f" And {counted(count - 1, f'other {noun}')}." if count > 1 else ""


def duration(seconds: float) -> str:
    """A duration in its largest unit, in the way that kubectl shows an age."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
