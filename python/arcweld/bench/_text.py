"""A suite's author may put anything in a label, a name or an error. These keep it from being read as markup."""

import re

# Between two letters or digits an underscore means nothing, and names are full of those.
_INLINE_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKUP = re.compile(r"^(?=[-+#])|^\d+(?=[.)])")


def printable(text: str) -> str:
    """Line breaks and other control characters are spelt out, as in Python."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def markdown_inline(text: str) -> str:
    return _INLINE_MARKUP.sub(r"\\\g<0>", printable(text).strip())


def markdown_block(text: str) -> str:
    """For the start of a line or of a list's item."""
    return _BLOCK_MARKUP.sub(r"\g<0>\\", markdown_inline(text))


def plot_text(text: str) -> str:
    return printable(text).replace("$", r"\$")
