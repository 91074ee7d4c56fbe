"""The numbers and structs that Ascend C's headers, the library's kernel_*.c and Python share."""

from npudbg.frontends.native.declarations import Header
from npudbg.kernels.tensors import EVERY_TYPE
from npudbg.kernels.tile import program

CORES = ("unnamed", "unnamed_cube", "vector", "cube", "mix_1_1", "mix_1_2")
"""The kinds of core that a kernel runs on. One that names none gets those that its calls turn out to need."""
REQUESTS = ("done", "run", "find", "map", "outside", "restart", "stopped", "no_memory")
REASONS = ("traps", "misuse", "hangs", "endless", "signal", "too_deep", "own_limit", "no_values")
"""Why a kernel has stopped."""

ROWS = 1 << 19
"""About how many instructions of a launch are listed. Those after them still run."""
OPERANDS = 2 * ROWS
SLOTS = 1 << 16
WORDS = 1 << 20
MOST_BUFFERS = 8192
MOST_REMARKS = 4096
TEXT_BYTES = 1 << 25
CHUNK_BYTES = 1 << 16
SPACE_BYTES = 1 << 22
"""The distance between two on-chip memories of a core, while a kernel is listed."""


def _numbered(names: tuple[str, ...]) -> str:
    return " ".join(f"{name.upper()}={number}" for number, name in enumerate(names) if name.isidentifier())


LAUNCHING = Header(
    "ascendc/launching.h", "ascendc_runtime tiling_api platform register torch_npu", "<stdint.h> acl/acl_base.h"
)
LAUNCHING.enum("npudbg_op", "NPUDBG_OP_", _numbered(program.OPS))
LAUNCHING.enum("npudbg_pipe", "NPUDBG_PIPE_", _numbered((*program.PIPES, "count")))
LAUNCHING.enum("npudbg_space", "NPUDBG_SPACE_", _numbered(program.SPACES))
LAUNCHING.enum("npudbg_type", "NPUDBG_TYPE_", _numbered(EVERY_TYPE))
LAUNCHING.enum("npudbg_event", "NPUDBG_EVENT_", _numbered(program.EVENTS))
LAUNCHING.enum("npudbg_cores", "NPUDBG_CORES_", _numbered(CORES))
LAUNCHING.enum(
    "npudbg_mode",
    "NPUDBG_MODE_",
    f"ATOMIC={program.ATOMIC} LOOSE_TARGET={program.LOOSE_TARGET} CACHED={program.CACHED}",
)
LAUNCHING.callback("npudbg_enter", "void (*body)(void), void *arguments")
# `dtype` is the type that the parameter points to, or -1.
LAUNCHING.struct("npudbg_parameter", "int32_t offset; int32_t size; int32_t dtype")
LAUNCHING.struct(
    "npudbg_kernel",
    "const char *name; const char *parameter_names; const char *file; int32_t line; int32_t cores; "
    "int32_t may_use_cube; int32_t parameter_count; const npudbg_parameter *parameters; uint64_t argument_bytes; "
    "npudbg_enter enter",
)

_LISTING = Header("listing.h", includes="<stdint.h> ascendc/launching.h", is_private=True)
_LISTING.enum("listing_column", "COLUMN_", _numbered((*program.COLUMNS, "count_of_all")))
_LISTING.enum("listing_request", "LISTING_", _numbered(REQUESTS))
_LISTING.enum("listing_reason", "LISTING_", _numbered(REASONS))
_LISTING.enum("listing_remark", "LISTING_", _numbered(program.REMARKS))
_LISTING.macros(
    "LISTING_",
    f"{ROWS=} {OPERANDS=} {SLOTS=} {WORDS=} {MOST_BUFFERS=} {MOST_REMARKS=} {TEXT_BYTES=} {CHUNK_BYTES=} "
    f"{SPACE_BYTES=} FRESH_BYTE={program.FRESH_BYTE}",
)
_LISTING.callback("listing_body", "void")
# A set of word lists, numbered in the order in which they came. `homes` has the hash slot of each.
_LISTING.struct("listing_pool", "int64_t count; int64_t *words; int64_t *starts; int64_t *slots; int64_t *homes")
_GIVEN = (
    "const npudbg_kernel *kernel; listing_body body; const char *arguments; int64_t blocks; int64_t kind; "
    "uint64_t tiling_key; int64_t is_split; int64_t has_fixpipe; int64_t has_values; int64_t cube_cores; "
    "int64_t vector_cores; int64_t most_effort; uint64_t device_start; uint64_t device_bytes; int64_t capacities[6]; "
    "int64_t item_bytes[16]; char type_names[16][16]"
)
# `extents` has four words for each buffer: the addresses read and written of a global one, or the type of another.
_TABLES = (
    "int64_t *code; int64_t *operands; int64_t *remarks; int64_t *extents; int64_t *chips; char *text; "
    "listing_pool sites; listing_pool layouts; listing_pool buffers"
)
# `listed` is -1 until the list is full. `polls` says that one block has waited for another through global memory.
_PROGRESS = (
    "int64_t count; int64_t executed; int64_t operand_count; int64_t remark_count; int64_t text_bytes; "
    "int64_t text_count; int64_t listed; int64_t listed_operands; int64_t work; int64_t listed_work; int64_t polls"
)
_REQUEST = "int64_t address; int64_t size; int64_t answer; char message[512]"
_LISTING.struct("listing_state", "; ".join((_GIVEN, _TABLES, _PROGRESS, _REQUEST)))
