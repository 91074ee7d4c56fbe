// npudbg's stand-in for torch_npu's header of this name. An extension's launches go to PyTorch's current stream.
#pragma once

#include <c10/core/Device.h>

#include "../../../../ascendc/launching.h"

namespace c10_npu {
class NPUStream {
public:
    explicit NPUStream(aclrtStream handle) : handle_(handle) {}
    aclrtStream stream(bool = true) const { return handle_; }
    operator aclrtStream() const { return handle_; }

private:
    aclrtStream handle_;
};

inline NPUStream getCurrentNPUStream(c10::DeviceIndex device = -1) { return NPUStream(aclrtTorchStream(device)); }
} // namespace c10_npu
