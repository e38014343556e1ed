"""Small float32 matrix products: rotations, and attention to exact tokens. Four rows share each load."""

from typing import Any, NamedTuple

from ..format import LANES
from .instruction_sets import tile_columns
from .lanes import floats, four_totals, load, loader, store
from .memory import Floats, offset, stack_floats
from .runtime import helper, inlined
from .tile_loops import TILE

_WIDE = tile_columns()


class Matrix(NamedTuple):
    data: Floats
    stride: int  # from row to row
    rows: int
    columns: int


@inlined
def _four_rows(matrix: Matrix, first: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Four rows from this one on. Those past the last repeat it."""
    last = matrix.rows - 1
    return (
        offset(matrix.data, first * matrix.stride),
        offset(matrix.data, min(first + 1, last) * matrix.stride),
        offset(matrix.data, min(first + 2, last) * matrix.stride),
        offset(matrix.data, min(first + 3, last) * matrix.stride),
    )


def _tile_adder(width: int, is_transposed: bool = False) -> Any:
    load_tile = loader(width)

    @inlined
    def add_tiles(target: Matrix, left: Matrix, right: Matrix, first_row: int, column: int) -> int:
        """Add as many tiles as fit from this column on. Returns the column after them."""
        rows = Matrix(left.data, 1, left.columns, left.rows) if is_transposed else left
        (a, b, c, d), step = _four_rows(rows, first_row), left.stride if is_transposed else 1
        to_a, to_b, to_c, to_d = _four_rows(target, first_row)
        while column + width <= right.columns:
            sum_a, sum_b = load_tile(to_a, column), load_tile(to_b, column)
            sum_c, sum_d = load_tile(to_c, column), load_tile(to_d, column)
            for inner in range(right.rows):
                row = load_tile(right.data, inner * right.stride + column)
                sum_a += row * a[inner * step]
                sum_b += row * b[inner * step]
                sum_c += row * c[inner * step]
                sum_d += row * d[inner * step]
            store(to_a, column, sum_a)
            store(to_b, column, sum_b)
            store(to_c, column, sum_c)
            store(to_d, column, sum_d)
            column += width
        return column

    return add_tiles


_add_wide, _add_narrow, _add_pairs = _tile_adder(_WIDE), _tile_adder(LANES), _tile_adder(2)
_add_tile, _add_transposed_tile = (_tile_adder(min(_WIDE, TILE), is_transposed) for is_transposed in (False, True))


@helper
def add_product(target: Matrix, left: Matrix, right: Matrix) -> None:
    """target += left @ right, for an even number of columns."""
    for first_row in range(0, left.rows, 4):
        column = _add_wide(target, left, right, first_row, first_row * 0)
        column = _add_narrow(target, left, right, first_row, column)
        _add_pairs(target, left, right, first_row, column)


@helper
def add_tile_product(target: Matrix, left: Matrix, right: Matrix) -> None:
    """target += left @ right, for TILE columns."""
    for first_row in range(0, left.rows, 4):
        _add_tile(target, left, right, first_row, first_row * 0)


@helper
def add_transposed_product(target: Matrix, left: Matrix, right: Matrix) -> None:
    """target += left.T @ right, for TILE columns."""
    for first_row in range(0, left.columns, 4):
        _add_transposed_tile(target, left, right, first_row, first_row * 0)


@inlined
def _dot_four_rows(target: Floats, row: Floats, right: Matrix, first: int) -> None:
    a, b, c, d = _four_rows(right, first)
    whole = right.columns // LANES * LANES
    sum_a = sum_b = sum_c = sum_d = floats(0.0)
    for column in range(0, whole, LANES):
        part = load(row, column)
        sum_a += part * load(a, column)
        sum_b += part * load(b, column)
        sum_c += part * load(c, column)
        sum_d += part * load(d, column)
    store(target, 0, four_totals((sum_a, sum_b, sum_c, sum_d)))
    for column in range(whole, right.columns):
        target[0] += row[column] * a[column]
        target[1] += row[column] * b[column]
        target[2] += row[column] * c[column]
        target[3] += row[column] * d[column]


@helper
def dot_rows(target: Matrix, left: Matrix, right: Matrix) -> None:
    """target = left @ right.T"""
    last_four = stack_floats(4)
    for first in range(0, right.rows, 4):
        are_four = first + 4 <= right.rows
        for number in range(left.rows):
            dots = offset(target.data, number * target.stride + first)
            _dot_four_rows(dots if are_four else last_four, offset(left.data, number * left.stride), right, first)
            if not are_four:
                for index in range(right.rows - first):
                    dots[index] = last_four[index]
