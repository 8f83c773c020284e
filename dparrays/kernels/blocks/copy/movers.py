"""CPU loops that move a matrix, straight or transposed, through an epilogue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .... import language as lang
from ....language import Pointer
from ..epilogue import PLAIN, Epilogue, Output, finisher
from ..gemm.cpu.kernel import store_row
from ..work import moved

Mover = Callable[[Pointer, Any, Output, Any, int, int], None]

_NARROWEST_SQUARE = 4  # below this many rows or columns, single elements beat shuffles


@lang.unrolled
def _line(pitch: Any, index: int) -> int:
    """Where a line starts. A pitch is a number, or a table for lines that are unevenly spaced."""
    start: int = pitch[index] if isinstance(pitch, Pointer) else pitch * index
    return start


def mover(lanes: int, epilogue: Epilogue = PLAIN, *, transposed: bool = False) -> Mover:
    """`move(source, source_pitch, out, pitch, rows, columns)`, for a source with adjacent columns."""
    return (_transposing_mover if transposed else _straight_mover)(lanes, epilogue)


def _straight_mover(lanes: int, epilogue: Epilogue) -> Mover:
    finish = finisher(epilogue)

    @lang.device_func
    def move(source: Pointer, source_pitch: int, out: Output, pitch: int, rows: int, columns: int) -> None:
        if source_pitch == columns == pitch and rows > 0:  # as one row, short ones fill whole vectors
            rows, columns = 1, rows * columns
        for row in range(rows):
            for column in range(0, columns, lanes):
                value = lang.load(source + row * source_pitch + column, lanes, columns - column)
                finish(value, out, row * pitch + column, columns - column)

    return move


def _transposing_mover(lanes: int, epilogue: Epilogue) -> Mover:
    finish, area = finisher(epilogue), lanes * lanes

    # Only a cheap epilogue is repeated for each line of a square. Others take them from memory, in a loop.
    direct = epilogue.activation.is_cheap

    @lang.unrolled
    def turn_square(source: Pointer, pitch: Any, row: int, rows: int, columns: int) -> Any:
        def whole() -> Any:
            return tuple(lang.load(source + _line(pitch, row + i), lanes) for i in range(lanes))

        def ragged() -> Any:  # the last row fills the lanes that nobody stores
            starts = (_line(pitch, row + lang.minimum(i, rows - 1)) for i in range(lanes))
            return tuple(lang.load_between(source + start, lanes, 0, columns) for start in starts)

        return lang.transpose(lang.branch((rows == lanes) & (columns >= lanes), whole, ragged))

    @lang.unrolled
    def finish_lines(lines: Any, out: Output, pitch: Any, column: int) -> None:
        for i, line in enumerate(lines if direct else ()):
            finish(line, out, _line(pitch, column + i))

    @lang.device_func
    def move(source: Pointer, source_pitch: Any, out: Output, pitch: Any, rows: int, columns: int) -> None:
        if rows < _NARROWEST_SQUARE:
            for row in range(rows):
                start = _line(source_pitch, row)
                for column in range(columns):
                    finish(source[start + column], out, _line(pitch, column) + row)
            return
        if columns < _NARROWEST_SQUARE:
            for column in range(columns):
                start = _line(pitch, column)
                for row in range(rows):
                    finish(source[_line(source_pitch, row) + column], out, start + row)
            return
        square = lang.private_array(area)
        for column in range(0, columns, lanes):
            for row in range(0, rows, lanes):
                count = min(lanes, rows - row)
                lines = turn_square(source + column, source_pitch, row, count, columns - column)
                if direct and count == lanes and columns - column >= lanes:
                    finish_lines(lines, moved(out, row), pitch, column)
                    continue
                store_row(square, lines)
                for i in range(min(lanes, columns - column)):
                    finish(lang.load(square + i * lanes, lanes), out, _line(pitch, column + i) + row, count)

    return move
