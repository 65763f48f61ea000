from arcweld.bench._text import printable


class UsageError(Exception):
    """Bad input, which the command line reports in one line."""


def one_line(error: BaseException) -> str:
    first_line = printable(str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
