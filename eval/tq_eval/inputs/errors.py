class UserError(Exception):
    """Bad input. The command prints it as one line, without a traceback."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
