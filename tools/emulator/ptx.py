"""Parsing one kernel's PTX."""

import functools
import re
from dataclasses import dataclass

from .forms import require_known

_WRITES_NO_REGISTER = {"st", "stmatrix", "cp", "bra", "bar", "ret"}


@dataclass(frozen=True)
class Instruction:
    opcode: str
    modifiers: tuple  # such as ("global", "v4", "b32"); the last is usually the type
    operands: tuple  # a vector is a tuple of registers
    guard: str | None
    is_negated: bool  # whether it runs where the guard is false
    reads: tuple
    writes: tuple
    source: str  # the Python file and line that it came from
    text: str

    @property
    def type(self):
        return self.modifiers[-1]


@dataclass(frozen=True)
class Code:
    threads: int
    instructions: tuple
    labels: dict


@functools.cache
def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:[^"]*/)?([^/"]*)"', ptx))
    header, _, body = ptx[ptx.index(".reqntid") : ptx.index("$L__func_end0")].partition("{")
    body = re.sub(r"//.*|\.pragma.*", "", body)
    body = re.sub(r"^\s*(\.loc\s+\d+ \d+).*|^(\$\w+:)", r"\1\2;", body, flags=re.MULTILINE)  # they end with no ";"
    instructions, labels, source = [], {}, ""
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n").rstrip()  # inline assembly has braces of its own
        if statement.startswith(".loc"):
            _, file, line = statement.split()
            source = f"{files[file]}:{line}"
        elif statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif statement and not statement.startswith("."):
            instructions.append(_instruction(statement, source))
            require_known(instructions[-1])
    return Code(int(header.split()[1]), tuple(instructions), labels)


def _instruction(text, source):
    negation, guard, name, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
    opcode, *modifiers = name.split(".")
    parts = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
    first_read = 0 if opcode in _WRITES_NO_REGISTER else 1
    return Instruction(
        opcode=opcode,
        modifiers=tuple(modifiers),
        operands=tuple(tuple(re.findall(r"[^,{}\s]+", part)) if part[0] == "{" else part for part in parts),
        guard=guard,
        is_negated=bool(negation),
        reads=tuple(re.findall(r"%\w+", " ".join([*parts[first_read:], guard or ""]))),
        writes=tuple(re.findall(r"%\w+", " ".join(parts[:first_read]))),
        source=source,
        text=text,
    )
