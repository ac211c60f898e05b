"""The element types and reduction ops that can be benchmarked."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Element:
    label: str  # nccl-tests' name, where it has one.
    name: str  # The name in torch, NumPy and ACCL.
    size: int
    kind: Literal["bool", "signed", "unsigned", "float", "complex"]
    fraction_bits: int = 0
    bias: int = 0
    as_int8: bool = False  # A float that crosses the network as int8 with a scale.

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def needs_ml_dtypes(self) -> bool:
        return self.name.startswith(("bfloat", "float8"))

    @property
    def exact_up_to(self) -> int:
        """Whole numbers up to this one are exact, and none of them looks like the poison."""
        if self.is_inexact:
            return 1 << min(self.fraction_bits + 1, 24)
        return {1: 100, 2: 30_000, 4: 2 * 10**9, 8: 2**52}[self.size]

    def takes(self, op: str) -> bool:
        if op in BITWISE_OPS:
            return not self.is_inexact
        if op in ("avg", "mulsum"):
            return self.kind != "bool"
        return self.kind != "complex" or op not in ("min", "max")


# What `-d all` and `-o all` run, as in nccl-tests.
NCCL_ELEMENTS = (
    Element("int8", "int8", 1, "signed"),
    Element("uint8", "uint8", 1, "unsigned"),
    Element("int32", "int32", 4, "signed"),
    Element("uint32", "uint32", 4, "unsigned"),
    Element("int64", "int64", 8, "signed"),
    Element("uint64", "uint64", 8, "unsigned"),
    Element("half", "float16", 2, "float", 10, 15),
    Element("float", "float32", 4, "float", 23, 127),
    Element("double", "float64", 8, "float", 52, 1023),
    Element("bfloat16", "bfloat16", 2, "float", 7, 127),
    Element("f8e4m3", "float8_e4m3fn", 1, "float", 3, 7),
    Element("f8e5m2", "float8_e5m2", 1, "float", 2, 15),
)
NCCL_OPS = ("sum", "prod", "max", "min", "avg", "mulsum")

ELEMENTS = (
    *NCCL_ELEMENTS,
    Element("bool", "bool", 1, "bool"),
    Element("int16", "int16", 2, "signed"),
    Element("uint16", "uint16", 2, "unsigned"),
    Element("f8e4m3uz", "float8_e4m3fnuz", 1, "float", 3, 8),
    Element("f8e5m2uz", "float8_e5m2fnuz", 1, "float", 2, 16),
    Element("cfloat", "complex64", 8, "complex", 23, 127),
    Element("cdouble", "complex128", 16, "complex", 52, 1023),
)
BITWISE_OPS = ("band", "bor", "bxor")
OPS = (*NCCL_OPS, *BITWISE_OPS)
NO_OP = "none"
COMPRESSIONS = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


def narrowed(element: Element, compression: str | None) -> Element:
    """`element`, holding only values that it keeps exactly while it is compressed."""
    if not compression:
        return element
    narrow = sent_as(compression)
    if not narrow.is_inexact:
        return replace(element, as_int8=True)
    return replace(element, fraction_bits=narrow.fraction_bits, bias=narrow.bias)


def sent_as(compression: str) -> Element:
    return next(other for other in ELEMENTS if other.name == COMPRESSIONS[compression])


def accl_op(op: str) -> str:
    return {"mulsum": "premul_sum", NO_OP: "sum"}.get(op, op)


def factor_of(rank: int) -> int:
    """What `mulsum` multiplies a rank's input by."""
    return 1 + rank % 2
