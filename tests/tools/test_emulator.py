"""Single instructions of PTX, against values worked out from its manual."""

import struct

import pytest

from emulator.program import Program
from emulator.ptx import parse


def result_of(instruction, *operands):
    moves = "".join(f"mov.b64 %r{number}, {bits};" for number, bits in enumerate(operands, start=1))
    code = parse(f".reqntid 32 {{ {moves} {instruction}; ret; $L__func_end0")
    program = Program(code, parameters=(), memory=None, shared_bytes=0, place=(0, 0, 0), number=1)
    program.run()
    return int(program.read("%r0")[0])


def floats(*numbers):
    return int.from_bytes(struct.pack(f"<{len(numbers)}f", *numbers), "little")


@pytest.mark.parametrize(
    ("instruction", "operands", "expected"),
    [
        ("fma.rn.f32x2 %r0, %r1, %r2, %r3", (floats(2, 3), floats(5, -7), floats(1, 0.5)), floats(11, -20.5)),
        ("sub.rn.f32.bf16 %r0, %r1, %r2", (floats(3) >> 16, floats(0.001)), floats(2.999)),
        ("max.f32 %r0, %r1, %r2, %r3", (floats(1), floats(float("nan")), floats(4)), floats(4)),
        ("add.s16x2 %r0, %r1, %r2", (0x0001FFFF, 0x00010001), 0x00020000),
    ],
)
def test_the_newer_forms(instruction, operands, expected):
    assert result_of(instruction, *operands) == expected


@pytest.mark.parametrize(
    "instruction",
    ["add.sat.s32 %r0, %r1, %r1", "max.NaN.f32 %r0, %r1, %r1", "add.rz.f32 %r0, %r1, %r1", "tanh.approx.f32 %r0, %r1"],
)
def test_any_other_form_is_refused(instruction):
    with pytest.raises(NotImplementedError, match="does not know this form"):
        result_of(instruction, 1)
