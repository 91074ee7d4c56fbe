// The Python module. PyTorch's headers take most of the time to compile, so all the parts are one unit with this file.

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generators.cpp"
#include "memory.cpp"
#include "operators.cpp"
#include "process_group.cpp"
#include "streams.cpp"

namespace npudbg {

struct Backend : at::PrivateUse1HooksInterface {
    bool isBuilt() const override {
        return true;
    }

    bool isAvailable() const override {
        return deviceCount() > 0;
    }

    c10::DeviceIndex deviceCount() const override {
        return Guard().deviceCount();
    }

    bool hasPrimaryContext(c10::DeviceIndex device) const override {
        return ask<bool>("is_in_use", int(device));
    }

    c10::DeviceIndex getCurrentDevice() const override {
        return current.device;
    }

    void setCurrentDevice(c10::DeviceIndex device) const override {
        Guard().setDevice(c10::Device(NPU, device));
    }

    c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
        return Guard().exchangeDevice(c10::Device(NPU, device)).index();
    }

    c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
        return exchangeDevice(device);
    }

    const at::Generator &getDefaultGenerator(c10::DeviceIndex device) const override {
        return default_generator(device);
    }

    at::Generator getNewGenerator(c10::DeviceIndex device) const override {
        TORCH_CHECK(!is_capturing, "A generator cannot be made during the capture of a graph.");
        return new_generator(device);
    }

    bool isPinnedPtr(const void *pointer) const override {
        return ask<bool>("is_pinned", uintptr_t(pointer));
    }

    c10::Allocator *getPinnedMemoryAllocator() const override {
        return pinned_allocator();
    }

    c10::Device getDeviceFromPtr(void *pointer) const override {
        return c10::Device(NPU, ask<int>("device_of_pointer", uintptr_t(pointer)));
    }

    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t size_bytes) const override {
        reallocate(storage, size_bytes);
    }
};

// A registration lasts as long as its library, so the libraries are never destroyed.
static torch::Library &library_for(const char *name_space) {
    return *new torch::Library(torch::Library::IMPL, name_space, c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
}

static void register_device(py::object python_hooks) {
    hooks = python_hooks.release();
    c10::impl::registerDeviceGuard(NPU, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Backend);
    register_memory(library_for("aten"));
    library_for("_").fallback(torch::CppFunction::makeFromBoxedFunction<launch>());
}

// Gives aten's operators of these names a kernel of their own, where the fallback would not be reached or be wrong.
static void claim(py::list tasks, py::list views) {
    torch::Library &aten = library_for("aten");
    for (py::handle name : tasks) {
        aten.impl(name.cast<std::string>().c_str(), torch::CppFunction::makeFromBoxedFunction<launch>());
    }
    for (py::handle name : views) {
        aten.impl(name.cast<std::string>().c_str(), torch::CppFunction::makeFromBoxedFunction<make_view>());
    }
}

static py::dict dtype_numbers() {
    py::dict numbers;
#define ADD_DTYPE(type, name) numbers[py::str(name_of(c10::ScalarType::name))] = int(c10::ScalarType::name);
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(ADD_DTYPE)
    return numbers;
}

static py::object wrapped_default_generator(int device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(device)));
}

}  // namespace npudbg

PYBIND11_MODULE(npudbg_device, module) {
    using namespace npudbg;
    bind_process_group(module);
    module.def("register_device", register_device);
    module.def("claim", claim);
    module.def("dtype_numbers", dtype_numbers);
    module.def("default_generator", wrapped_default_generator);
    module.def("current_device", [] { return int(current.device); });
    module.def("set_device", [](int device) { current.device = device; });
    module.def("current_stream", [](int device) { return current.streams[device]; });
    module.def("set_stream", [](int device, int64_t id) { current.streams[device] = id; });
    module.def("reset_thread", [] { current = {}; });
    module.def("set_capturing", [](bool value) { is_capturing = value; });
}
