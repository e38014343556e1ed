"""Any row of `instruction_sets` on any CPU. The instructions that it lacks are spelled out in plain LLVM."""

import functools

from llvmlite import binding, ir

from tq_kernels.numba_backend import instruction_sets, products
from tq_kernels.numba_backend.simd import FLOAT, INT8, INT16, INT32, INT64, Emitter, constant, vector
from tq_kernels.once import Once

NATIVE = instruction_sets.available()


def _widened(emit, lanes, element, *, signed):
    narrow = emit.builder.bitcast(lanes, vector(element, lanes.type.count * lanes.type.element.width // element.width))
    return (emit.builder.sext if signed else emit.builder.zext)(narrow, vector(INT32, narrow.type.count))


def _dots(emit, left, right, *, element, together):
    """The sums of so many neighbouring products. Of bytes, the left ones are unsigned."""
    left = _widened(emit, left, element, signed=element == INT16)
    terms = emit.builder.mul(left, _widened(emit, right, element, signed=True))
    parts = (emit.shuffle(terms, range(first, terms.type.count, together)) for first in range(together))
    return functools.reduce(emit.builder.add, parts)


def _saturated_pairs(emit, left, right):
    sums = _dots(emit, left, right, element=INT8, together=2)
    clamped = emit.call("smax", emit.call("smin", sums, constant(INT32, 32767)), constant(INT32, -32768))
    return emit.builder.trunc(clamped, vector(INT16))


def _by_lane(emit, indices, find):
    found = indices.type(None)
    for lane in range(indices.type.count):
        index = emit.builder.extract_element(indices, INT32(lane))
        found = emit.builder.insert_element(found, find(lane, index), INT32(lane))
    return found


def _entry(emit, table, index, *, first, size):
    place = emit.builder.add(emit.builder.and_(index, index.type(size - 1)), index.type(first))
    return emit.builder.extract_element(table, place)


def _permuted(emit, table, indices):
    return _by_lane(emit, indices, lambda lane, index: _entry(emit, table, index, first=0, size=table.type.count))


def _shuffled_bytes(emit, table, indices, *, first_missing):
    """Within each 16 bytes. An index from `first_missing` on finds 0."""
    found = _by_lane(emit, indices, lambda lane, index: _entry(emit, table, index, first=lane // 16 * 16, size=16))
    is_present = emit.builder.icmp_unsigned("<", indices, constant(INT8, first_missing, indices.type.count))
    return emit.builder.select(is_present, found, indices.type(None))


def _multishifted(emit, places, source):
    """Each byte is the eight bits from its place on, in its own 64 bits, which wrap around."""
    builder, quads = emit.builder, emit.builder.bitcast(source, vector(INT64, 8))
    quad = emit.shuffle(quads, [lane // 8 for lane in range(64)])
    return builder.trunc(emit.call("fshr", quad, quad, builder.zext(places, quad.type)), source.type)


_MEANINGS = {
    "x86.avx2.pmadd.wd": functools.partial(_dots, element=INT16, together=2),
    "x86.avx2.pmadd.ub.sw": _saturated_pairs,
    "x86.avx2.pshuf.b": functools.partial(_shuffled_bytes, first_missing=128),
    "x86.avx512.pmaddw.d.512": functools.partial(_dots, element=INT16, together=2),
    "x86.avx512.vpdpwssds.512": lambda emit, sums, *factors: emit.call(
        "sadd.sat", sums, _dots(emit, *factors, element=INT16, together=2)
    ),
    "x86.avx512.vpdpbusd.512": lambda emit, sums, *factors: emit.builder.add(
        sums, _dots(emit, *factors, element=INT8, together=4)
    ),
    "x86.avx512.permvar.hi.512": _permuted,
    "x86.avx512.permvar.qi.512": _permuted,
    "x86.avx512.pmultishift.qb.512": _multishifted,
    "aarch64.neon.tbl1.v16i8": functools.partial(_shuffled_bytes, first_missing=16),
}


def _function(module, name, result, operands):
    """Never inlined, so that it is compiled once and not at each use."""
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(result, [operand.type for operand in operands]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        emit = Emitter(ir.IRBuilder(function.append_basic_block()))
        emit.builder.ret(_MEANINGS[name](emit, *function.args))
    return module.globals[name]


def _offer(monkeypatch, rows):
    monkeypatch.setattr(instruction_sets, "available", lambda: rows)
    monkeypatch.setattr(products, "_tables", Once())


def in_floats(monkeypatch):
    _offer(monkeypatch, [])


def without_bytes(monkeypatch):
    _offer(monkeypatch, [instructions for instructions in NATIVE if instructions.per_word == 1])


def use_only(monkeypatch, instructions):
    _offer(monkeypatch, [instructions])
    if instructions in NATIVE:
        return
    real = Emitter.intrinsic

    def intrinsic(emit, name, result, *operands):
        if name.startswith(("x86.", "aarch64.")):
            return emit.builder.call(_function(emit.builder.module, name, result, operands), operands)
        return real(emit, name, result, *operands)

    monkeypatch.setattr(Emitter, "intrinsic", intrinsic)
    monkeypatch.setattr(products, "compile_cached", lambda compiler, function, variant: compiler()(function))


def assembly(variant, *, triple, cpu):
    """Of a loop with its real instructions, for any processor."""
    words, floats = INT16.as_pointer(), FLOAT.as_pointer()
    operands, module = ir.LiteralStructType([words, words, words, floats, INT64, floats, floats]), ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [operands.as_pointer()]), "loop")
    builder = ir.IRBuilder(function.append_basic_block())
    products.emit_loop(builder, function.args[0], variant)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu)
    return machine.emit_assembly(binding.parse_assembly(str(module)))
