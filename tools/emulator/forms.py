"""The forms of each instruction that the emulator knows. Any other could be misread, and so is refused."""

import re

_INTEGER, _BITS, _SHARED = "[su](16|32|64)", "b(16|32|64)", r"shared(::cta)?"
_FLOAT = r"(rn\.)?(ftz\.)?(f32|f32x2|f16|f16x2|bf16|f64)"
_MIXED = r"(rn\.)?f32\.b?f16"
_SCALAR = f"({_INTEGER}|{_BITS}|f32|f16|bf16|f64)"
_MATRICES = r"sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16"
_LOADED = r"(v[24]\.)?[bsuf](8|16|32|64)"
# By opcodes, a pattern for the modifiers, and then "/" and the number of operands.
_PATTERNS = {
    "add sub": f"({_INTEGER}|[su]16x2|{_FLOAT}|{_MIXED})/3",
    "mul": rf"((lo|hi|wide)\.{_INTEGER}|{_FLOAT})/3",
    "mad": rf"(lo|wide)\.{_INTEGER}/4",
    "fma": f"({_FLOAT}|{_MIXED})/4",
    "div": rf"({_INTEGER}|(full|rn)\.f32)/3",
    "rem": f"{_INTEGER}/3",
    "max min": f"({_INTEGER}|[su]16x2|{_FLOAT})/3|f32/4",
    "abs neg": f"({_INTEGER}|{_FLOAT})/2",
    "sqrt ex2 rcp": r"(approx|rn)(\.ftz)?\.f32/2",
    "and or xor": f"({_BITS}|pred)/3",
    "not": f"({_BITS}|pred)/2",
    "popc": "b32/2",
    "shl shr": f"({_INTEGER}|{_BITS})/3",
    "mov": f"({_SCALAR}|pred)/2",
    "selp": f"{_SCALAR}/4",
    "cvt": (
        r"[su](8|16|32|64)\.[su](8|16|32|64)/2|f32\.b?f16/2|f64\.f32/2|rna\.tf32\.f32/2|rn\.b?f16x2\.f32/3"
        rf"|rn\.(f32|b?f16)\.({_INTEGER}|f32|f64)/2|rmi(\.ftz)?\.f32\.f32/2|rzi\.{_INTEGER}\.f32/2"
    ),
    "setp": rf"((eq|ne|lt|le|gt|ge)u?|nan|num)\.{_SCALAR}/3",
    "prmt": "b32/4",
    "lop3": "b32/5",
    "bfe": "[su](32|64)/4",
    "bfi": "b32/5",
    "shfl": r"sync\.(bfly|idx)\.b32/5",
    "redux": r"sync\.(add|max|min)\.[suf]32/3",
    "mma": r"sync\.aligned\.(m16n8k16\.row\.col\.f32\.f16\.f16|m16n8k8\.row\.col\.f32\.tf32\.tf32)\.f32/4",
    "ld": rf"(param|global(\.cg|\.nc)?|{_SHARED})\.{_LOADED}/2",
    "st": rf"(global|{_SHARED})\.{_LOADED}/2",
    "atom": r"global\.gpu\.acq_rel\.add\.u32/3",
    "cp": r"async\.(c[ag]\.shared\.global/[34]|commit_group/0|wait_group/1)",
    "ldmatrix stmatrix": f"{_MATRICES}/2",
    "bar": r"(warp\.)?sync/1",
    "bra": "(uni)?/1",
    "ret": "/0",
}
_BY_OPCODE = {opcode: re.compile(pattern) for opcodes, pattern in _PATTERNS.items() for opcode in opcodes.split()}


def require_known(instruction):
    form, pattern = f"{'.'.join(instruction.modifiers)}/{len(instruction.operands)}", _BY_OPCODE.get(instruction.opcode)
    if pattern is None or not pattern.fullmatch(form):
        raise NotImplementedError(f"The emulator does not know this form, at {instruction.source}: {instruction.text}")
