"""The spellings of element types."""

import re

# torch's name, then the short one, then the rest. Where torch and NumPy differ ("float", "int"), torch wins.
_SPELLINGS = (
    ("float64", "f64", "double", "fp64"),
    ("float32", "f32", "float", "fp32", "single"),
    ("float16", "f16", "half", "fp16"),
    ("bfloat16", "bf16"),
    ("float8_e4m3fn", "f8_e4m3fn", "f8_e4m3"),
    ("float8_e4m3fnuz", "f8_e4m3fnuz"),
    ("float8_e5m2", "f8_e5m2"),
    ("float8_e5m2fnuz", "f8_e5m2fnuz"),
    ("float8_e8m0fnu", "f8_e8m0fnu"),
    ("float4_e2m1fn_x2", "f4_e2m1fn_x2"),
    ("complex128", "c128", "cdouble"),
    ("complex64", "c64", "cfloat", "csingle"),
    ("complex32", "c32", "chalf"),
    ("int64", "i64", "long", "longlong"),
    ("int32", "i32", "int", "intc"),
    ("int16", "i16", "short"),
    ("int8", "i8", "byte"),
    ("uint64", "u64", "ulong", "ulonglong"),
    ("uint32", "u32", "uintc"),
    ("uint16", "u16", "ushort"),
    ("uint8", "u8", "ubyte"),
    ("bool", "bool", "bool_"),
)
_SHORT_NAMES = {names[0]: names[1] for names in _SPELLINGS}
# Types with only torch's spelling.
_RARE = re.compile(r"u?int[1-7]|(bits|qu?int)\d+(x\d)?|bcomplex32")
_LIBRARY = re.compile(r"^(torch|numpy|np)\.")

NAMES = tuple(_SHORT_NAMES)
SPELLINGS = {spelling: names[0] for names in _SPELLINGS for spelling in names}


def canonical(spelling: str) -> str | None:
    """torch's name, without prefix, for any spelling of a dtype; None when it is not one."""
    name = _LIBRARY.sub("", spelling.strip().lower())
    return name if _RARE.fullmatch(name) else SPELLINGS.get(name)


def short_name(name: str) -> str:
    """`f32` for `float32` or `torch.float32`. A name with no short form stays as it is."""
    name = name.removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)
