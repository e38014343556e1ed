"""A rough model of the cycles that one program takes when it has a multiprocessor to itself.

A warp issues one instruction a cycle. The compiler is taken to hide latency within a run of straight code, but every
branch and barrier waits for the operands of all that came before it.
"""

from collections import Counter

from .memory import WARP

_LATENCIES = {
    "shfl": 24,
    "redux": 24,
    "ldmatrix": 30,
    "mma": 25,
    "div": 40,
    "rem": 40,
    "sqrt": 18,
    "ex2": 18,
    "atom": 400,
}
_USUAL_LATENCY, _NEAR_LOAD, _FAR_LOAD = 4, 35, 280  # far is from the second-level cache
_BRANCH, _BARRIER = 5, 20
_LINE_BYTES = 128


class Clock:
    """An observer for `Program.run`."""

    def __init__(self):
        self.cycles = self.instructions = 0
        self.cycles_by_source = Counter()
        self._ready = {}  # by register
        self._last_branch = self._latest_start = 0
        self._lines_loaded = set()

    def __call__(self, program, instruction):
        before = self.cycles
        start = max([self._last_branch, *(self._ready.get(register, 0) for register in instruction.reads)])
        ready = start
        if instruction.opcode != "mov":  # which register allocation removes
            self.instructions += 1
            self.cycles += 1
            self._latest_start = max(self._latest_start, start)
            ready += self._latency(program, instruction)
        self._ready |= dict.fromkeys(instruction.writes, ready)
        is_barrier = instruction.opcode == "bar" and program.code.threads > WARP
        if is_barrier or instruction.opcode in ("bra", "ret"):
            self.cycles = max(self.cycles, self._latest_start) + (_BARRIER if is_barrier else _BRANCH)
            self._last_branch = self.cycles
        self.cycles_by_source[instruction.source] += self.cycles - before

    def _latency(self, program, instruction):
        if instruction.opcode != "ld" or instruction.modifiers[0] == "param" or not program.active.any():
            return _LATENCIES.get(instruction.opcode, _USUAL_LATENCY)
        if instruction.modifiers[0] != "global":
            return _NEAR_LOAD
        lines = set((program.address(instruction.operands[1])[program.active] // _LINE_BYTES).tolist())
        is_near = lines <= self._lines_loaded
        self._lines_loaded |= lines
        return _NEAR_LOAD if is_near else _FAR_LOAD
