"""What each instruction computes, by the PTX manual's definitions, for all of a program's threads at once."""

import functools

import numpy as np

from .bits import is_float, low_bits, to_bits, to_numbers, width
from .memory import WARP

_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda left, right, addend: left * right + addend,
    "fma": lambda left, right, addend: left * right + addend,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "max": lambda *operands: functools.reduce(np.fmax, operands),  # Blackwell takes three
    "min": lambda *operands: functools.reduce(np.fmin, operands),
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "popc": np.bitwise_count,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _sources(program, instruction, kind=None):
    return [to_numbers(program.read(operand), kind or instruction.type) for operand in instruction.operands[1:]]


def _flushed(numbers):
    return np.where(abs(numbers) < 2.0**-126, 0.0, numbers)


def _divide(left, right):
    return left / right if left.dtype.kind == "f" else np.sign(left) * np.sign(right) * (abs(left) // abs(right))


def arithmetic(program, instruction):
    kind, modifiers, sources = instruction.type, instruction.modifiers, _sources(program, instruction)
    compute = _divide if instruction.opcode == "div" else _PLAIN[instruction.opcode]
    if modifiers[-2:-1] == ("f32",):  # of mixed precision: the addend and the result are float32
        kind, sources[-1] = "f32", _sources(program, instruction, "f32")[-1]
    if "wide" in modifiers:
        kind = f"{kind[0]}{2 * width(kind)}"
        sources[2:] = _sources(program, instruction, kind)[2:]
    if "hi" in modifiers:
        assert instruction.opcode == "mul" and width(kind) < 64
        result = compute(*sources) >> width(kind)
    elif not is_float(kind):
        result = compute(*sources)
    elif "ftz" in modifiers:
        result = _flushed(compute(*(_flushed(source.astype(np.float64)) for source in sources)))
    else:
        result = compute(*(source.astype(np.float64) for source in sources))
    program.write(instruction.operands[0], to_bits(result, kind))


def shift(program, instruction):
    target, source, count = instruction.operands
    numbers = to_numbers(program.read(source), instruction.type)
    count = np.minimum(low_bits(program.read(count), 32), 63).astype(numbers.dtype)
    program.write(
        target, to_bits(numbers << count if instruction.opcode == "shl" else numbers >> count, instruction.type)
    )


def move(program, instruction):
    (target, source), size = instruction.operands, width(instruction.type)
    if isinstance(target, tuple):
        part = size // len(target)
        for index, register in enumerate(target):
            program.write(register, low_bits(program.read(source) >> part * index, part))
    elif isinstance(source, tuple):
        part = size // len(source)
        program.write(
            target, sum(low_bits(program.read(register), part) << part * index for index, register in enumerate(source))
        )
    else:
        program.write(target, low_bits(program.read(source), size))


def select(program, instruction):
    target, if_true, if_false, condition = instruction.operands
    chosen = np.where(program.read(condition) & 1, program.read(if_true), program.read(if_false))
    program.write(target, low_bits(chosen, width(instruction.type)))


def convert(program, instruction):
    kind, (numbers, *more) = instruction.modifiers[-2], _sources(program, instruction)
    if more:
        result = to_bits(numbers, kind.removesuffix("x2")) << 16 | to_bits(more[0], kind.removesuffix("x2"))
    elif kind == "tf32":
        result = to_bits(numbers, "f32") + 0x1000 & 0xFFFFE000
    elif "rmi" in instruction.modifiers:
        result = to_bits(np.floor(numbers), kind)
    elif "rzi" in instruction.modifiers:
        result = to_bits(np.nan_to_num(np.trunc(numbers)).astype(np.int64), kind)
    else:
        result = to_bits(numbers, kind)
    program.write(instruction.operands[0], _extended(result, kind))


def _extended(bits, kind):
    """A signed result fills its whole register."""
    return to_numbers(bits, kind).astype(np.uint64) if kind[0] == "s" else bits


def compare(program, instruction):
    (left, right), name = _sources(program, instruction), instruction.modifiers[0]
    is_unordered = (left != left) | (right != right)
    if name in ("nan", "num"):
        result = is_unordered == (name == "nan")
    else:
        result = np.where(is_unordered, name.endswith("u"), _COMPARISONS[name[:2]](left, right))
    program.write(instruction.operands[0], result.astype(np.uint64))


def permute_bytes(program, instruction):
    assert instruction.modifiers == ("b32",)
    low, high, selectors = _sources(program, instruction)
    result = np.zeros_like(low)
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = (low | high << 32) >> (selector & 7) * 8 & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    program.write(instruction.operands[0], result)


def logic_by_table(program, instruction):
    first, second, third, table = _sources(program, instruction)
    result = np.zeros_like(first)
    for case in range(8):
        if int(table[0]) >> case & 1:
            result |= (
                (first if case & 4 else ~first) & (second if case & 2 else ~second) & (third if case & 1 else ~third)
            )
    program.write(instruction.operands[0], low_bits(result, 32))


def extract_field(program, instruction):
    target, source, start, count = instruction.operands
    field = low_bits(program.read(source) >> program.read(start), int(count)).astype(np.int64)
    if instruction.type[0] == "s":
        field -= field >> int(count) - 1 << int(count)
    program.write(target, to_bits(field, instruction.type))


def insert_field(program, instruction):
    field, into, start, count = _sources(program, instruction)
    place = (1 << count) - 1 << start
    program.write(instruction.operands[0], to_bits(into & ~place | field << start & place, instruction.type))


def shuffle(program, instruction):
    target, source, lane, clamp, _ = instruction.operands
    assert int(clamp, 0) == WARP - 1
    lanes = (program.read(lane) % WARP).astype(int)
    partners = program.threads ^ lanes if "bfly" in instruction.modifiers else program.threads // WARP * WARP + lanes
    program.write(target, program.read(source)[partners])


def reduce_warp(program, instruction):
    reduce = {"add": np.sum, "max": np.max, "min": np.min}[instruction.modifiers[1]]
    totals = reduce(_sources(program, instruction)[0].reshape(-1, WARP), axis=1)
    program.write(instruction.operands[0], to_bits(totals.repeat(WARP), instruction.type))


def multiply_matrices(program, instruction):
    """Each warp's [16, k] · [k, 8]. A register holds an [8, k / 2] tile, four threads to a row."""
    targets, left, right, addends = instruction.operands
    kind = instruction.modifiers[-2]
    assert (instruction.modifiers[2], kind) in {("m16n8k16", "f16"), ("m16n8k8", "tf32")}

    def tile(register):
        bits = program.read(register)
        numbers = to_numbers(bits, "f16x2") if kind == "f16" else to_numbers(bits & 0xFFFFE000, "f32")
        return numbers.astype(np.float64).reshape(len(bits) // WARP, 8, -1)

    top_left, bottom_left, top_right, bottom_right = map(tile, left)
    product = np.block([[top_left, top_right], [bottom_left, bottom_right]]) @ np.block(list(map(tile, right))).mT
    parts = [product[:, rows : rows + 8, column::2].reshape(-1) for rows in (0, 8) for column in (0, 1)]
    sums = [part + to_numbers(program.read(addend), "f32") for part, addend in zip(parts, addends, strict=True)]
    for target, total in zip(targets, sums, strict=True):
        program.write(target, to_bits(total, "f32"))


def _registers(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _memory(program, instruction):
    return program.shared if instruction.modifiers[0].startswith("shared") else program.memory


def load(program, instruction):
    (targets, address), kind, active = instruction.operands, instruction.type, program.active
    if instruction.modifiers[0] == "param":
        value = program.parameters[int(address.strip("[]").rpartition("_")[2])]
        program.write(targets, _extended(low_bits(np.full(len(active), value, np.uint64), width(kind)), kind))
        return
    size, registers = width(kind) // 8, _registers(targets)
    data = _memory(program, instruction).load(program.address(address)[active], size * len(registers), program.access())
    for register, column in zip(registers, data.view(f"u{size}").T, strict=True):
        bits = np.zeros(len(active), np.uint64)
        bits[active] = column
        program.write(register, _extended(bits, kind))


def store(program, instruction):
    (address, sources), active = instruction.operands, program.active
    columns = np.stack([program.read(register)[active] for register in _registers(sources)], axis=1)
    data = columns.astype(f"u{width(instruction.type) // 8}").view(np.uint8)
    _memory(program, instruction).store(program.address(address)[active], data, program.access())


def add_atomically(program, instruction):
    (target, address, amount), active = instruction.operands, program.active
    assert active.sum() == 1 and {"add", "acq_rel"} <= set(instruction.modifiers)
    before = program.memory.add_atomically(program.address(address)[active], program.read(amount)[active][0])
    program.write(target, np.full(len(active), before, np.uint64))
    program.is_ordered = True


def copy_asynchronously(program, instruction):
    if "commit_group" in instruction.modifiers:
        program.copy_groups.append([])
    elif "wait_group" in instruction.modifiers:
        while len(program.copy_groups) - 1 > int(instruction.operands[0]):  # the last is not committed yet
            for complete in program.copy_groups.pop(0):
                complete(program.access())
    else:
        target, source, size, *source_size = instruction.operands
        is_read = program.active & (program.read(source_size[0]) != 0) if source_size else program.active
        data = np.zeros((len(is_read), int(size, 0)), np.uint8)
        if is_read.any():
            data[is_read] = program.memory.load(program.address(source)[is_read], int(size, 0), program.access(is_read))
        addresses = program.address(target)[program.active]
        program.copy_groups[-1].append(program.shared.begin_copy(addresses, data[program.active], program.access()))


def move_matrices(program, instruction):
    """ldmatrix and stmatrix: each register is an [8, 8] tile of 16-bit words, whose rows eight threads point to."""
    is_load = instruction.opcode == "ldmatrix"
    registers, address = instruction.operands if is_load else reversed(instruction.operands)
    addresses = program.address(address)

    def arranged(words):
        tiles = words.reshape(-1, 8, 8)
        return np.ascontiguousarray(tiles.mT if "trans" in instruction.modifiers else tiles)

    for index, register in enumerate(_registers(registers)):
        pointing = program.threads % WARP // 8 == index
        if is_load:
            words = program.shared.load(addresses[pointing], 16, program.access(pointing)).view(np.uint16)
            program.write(register, arranged(words).view(np.uint32).reshape(-1).astype(np.uint64))
        else:
            rows = arranged(program.read(register).astype(np.uint32).view(np.uint16)).view(np.uint8).reshape(-1, 16)
            program.shared.store(addresses[pointing], rows, program.access(pointing))


def barrier(program, instruction):
    assert program.active.all()
    program.warp_barriers += 1
    program.block_barriers += "warp" not in instruction.modifiers


BY_OPCODE = dict.fromkeys([*_PLAIN, "div"], arithmetic) | {
    "shl": shift,
    "shr": shift,
    "mov": move,
    "selp": select,
    "cvt": convert,
    "setp": compare,
    "prmt": permute_bytes,
    "lop3": logic_by_table,
    "bfe": extract_field,
    "bfi": insert_field,
    "shfl": shuffle,
    "redux": reduce_warp,
    "mma": multiply_matrices,
    "ld": load,
    "st": store,
    "atom": add_atomically,
    "cp": copy_asynchronously,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "bar": barrier,
}
