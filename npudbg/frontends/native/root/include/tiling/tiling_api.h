// Of the vendor's tiling library, npudbg has only the facts about the chip. It does not simulate the Matmul class.
#pragma once

#include "platform/platform_ascendc.h"

namespace matmul_tiling {
struct __attribute__((unavailable("npudbg does not simulate the Matmul class"))) MatmulApiTiling;
struct __attribute__((unavailable("npudbg does not simulate the Matmul class"))) MultiCoreMatmulTiling;
} // namespace matmul_tiling
