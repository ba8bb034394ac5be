"""Keeps users' text, such as a file's name, from being obeyed by a terminal."""


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
