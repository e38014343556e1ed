"""Argument checks shared by the public classes."""

import contextlib
import numbers

MAX_DIM = 16384  # a rotation is dim² floats: 1 GiB here


def require_integer(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= lowest and (highest is None or number <= highest):
            return number
    limits = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
    raise ValueError(f"{name} must be an integer {limits}, not {value!r}.")


def require_size(name: str, size: object) -> int:
    """A number of bytes, or text such as "2GB"."""
    if type(size) is int and size >= 0:
        return size
    import pydantic  # late, since few calls need it

    if not isinstance(size, bool):
        with contextlib.suppress(ValueError, OverflowError):
            whole = int(float(size)) if isinstance(size, numbers.Real) and float(size) >= 0 else size
            return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(whole))
    raise ValueError(f'{name} must be a number of bytes, or text such as "2GB", not {size!r}.')
