"""Wording shared by messages, logs and tables."""

MIB = 1 << 20
GIB = 1 << 30


def gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


def printable(text: str) -> str:
    """Spell out control characters, so that text from outside cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def path_parts(path: str) -> list[str]:
    """Split a path from any platform, since a recording is replayed on any other."""
    return path.replace("\\", "/").rstrip("/").split("/")
