"""The operators of aclnn, the two-phase C API. Each is an entry of the registry, under a name such as `aclnnAdd`.

An entry has aclnn's parameters and rules for types. Where the registry has a graph operator that does the work, the
entry calls that.
"""

from npudbg.kernels.aclnn import attention, images, layers, movement, pointwise, products, reductions, selection
from npudbg.kernels.aclnn.definition import Definition

DEFINITIONS: dict[str, Definition] = {
    f"aclnn{definition.name}": definition
    for module in (pointwise, reductions, layers, products, images, movement, selection, attention)
    for definition in module.DEFINITIONS
}
