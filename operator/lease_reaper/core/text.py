"""Names come from other people's code, and must stay text wherever they are shown."""


def printable(text: str, limit: int = 200) -> str:
    """One line, with control and direction characters spelt out as escapes."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def short(ray_id: str) -> str:
    """Enough of a node, worker or actor id to search a log for."""
    return ray_id[:12]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
