"""Format user-supplied names as figure labels."""


def truncate_label(text: str, max_length: int) -> str:
    """Fit ``text`` on one line of ``max_length`` characters. The middle is cut, because names differ at their ends.

    >>> truncate_label("images/train/cat/0001.jpg", 15)
    'images/tr…1.jpg'
    """
    text = "".join(character if character.isprintable() else "?" for character in text)
    if len(text) <= max_length:
        return text
    suffix_length = max_length // 3
    return f"{text[: max_length - suffix_length - 1]}…{text[len(text) - suffix_length :]}"


def format_label(kind: str, name: str) -> str:
    """Prefix ``name`` with ``kind`` if it is only a number.

    >>> format_label("class", "0"), format_label("class", "cat")
    ('class 0', 'cat')
    """
    return f"{kind} {name}" if name.isdigit() else name
