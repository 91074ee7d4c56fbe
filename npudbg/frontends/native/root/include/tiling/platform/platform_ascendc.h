// What a host may ask about the simulated chip.
#pragma once

#include <cstdint>

#include "../../ascendc/launching.h"

namespace platform_ascendc {
enum class CoreMemType { L0_A, L0_B, L0_C, L1, L2, UB, HBM };

class PlatformAscendC {
public:
    uint32_t GetCoreNumAic() const { return aclrtAscendCChipFact("cube"); }
    uint32_t GetCoreNumAiv() const { return aclrtAscendCChipFact("vector") ?: GetCoreNumAic(); }
    uint32_t GetCoreNum() const { return GetCoreNumAiv(); }
    uint32_t GetLibApiWorkSpaceSize() const { return 16 << 20; }
    void GetCoreMemSize(CoreMemType memory, uint64_t &size) const {
        const char *const names[] = {"l0a", "l0b", "l0c", "l1", "l2", "ub", "hbm"};
        size = aclrtAscendCChipFact(names[int(memory)]);
    }
};

struct PlatformAscendCManager {
    static PlatformAscendC *GetInstance(const char * = nullptr) {
        static PlatformAscendC platform;
        return &platform;
    }
};
} // namespace platform_ascendc
