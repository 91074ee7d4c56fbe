// npudbg's stand-in for torch_npu's header of this name. There is no queue on the host, so a handler runs at once.
#pragma once

#include <functional>
#include <string>

#include <c10/util/Exception.h>

#include "../core/npu/NPUStream.h"

namespace at_npu::native {
class OpCommand {
public:
    static void RunOpApi(const std::string &name, const std::function<int()> &handler, bool = false) {
        int code = handler();
        TORCH_CHECK(code == 0, name, " failed with the code ", code);
    }
    static void RunOpApiV2(const std::string &name, const std::function<int()> &handler, bool = false) {
        RunOpApi(name, handler);
    }
    OpCommand &Name(const std::string &name) {
        name_ = name;
        return *this;
    }
    OpCommand &SetCustomHandler(std::function<int()> handler) {
        handler_ = std::move(handler);
        return *this;
    }
    void Run() { RunOpApi(name_, handler_); }

private:
    std::string name_;
    std::function<int()> handler_;
};
} // namespace at_npu::native
