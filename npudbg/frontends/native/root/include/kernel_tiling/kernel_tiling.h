// The tiling structs of the vendor's high-level library would be here. npudbg simulates none of them.
#pragma once

#include <cstdint>

namespace AscendC::tiling {}
