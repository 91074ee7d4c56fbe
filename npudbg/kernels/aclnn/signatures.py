"""How the parameters of an aclnn operator's first phase are written down, and what each becomes in C.

Parameters stand between commas. Each is a kind and a name, with `?` after it if it may be null. A bare name is a
tensor that the operator reads.
"""

from functools import cache
from typing import NamedTuple

C_TYPES = {
    "tensor": "const aclTensor *",
    "mutable": "aclTensor *",
    "tensors": "const aclTensorList *",
    "out": "aclTensor *",
    "const_out": "const aclTensor *",
    "outs": "aclTensorList *",
    "inout": "aclTensor *",
    "const_inout": "const aclTensor *",
    "scalar": "const aclScalar *",
    "ints": "const aclIntArray *",
    "dtype": "aclDataType ",
    "text": "const char *",
    **{name: f"{name} " for name in ("int64_t", "uint64_t", "int8_t", "int", "bool", "float", "double")},
}
"""The C type of each kind. The vendor's headers use `const` irregularly, so it does not tell inputs from outputs."""


class Parameter(NamedTuple):
    name: str
    kind: str
    is_optional: bool

    @property
    def is_read(self) -> bool:
        return self.kind in ("tensor", "mutable", "tensors", "inout", "const_inout")

    @property
    def is_written(self) -> bool:
        return self.kind in ("out", "const_out", "outs", "inout", "const_inout")

    @property
    def is_list(self) -> bool:
        return self.kind in ("tensors", "outs")

    @property
    def is_operand(self) -> bool:
        return self.is_read or self.is_written


@cache
def parse(text: str) -> tuple[Parameter, ...]:
    parameters = []
    for part in text.split(","):
        *kind, name = part.split()
        parameters.append(Parameter(name.removesuffix("?"), kind[0] if kind else "tensor", name.endswith("?")))
    return tuple(parameters)
