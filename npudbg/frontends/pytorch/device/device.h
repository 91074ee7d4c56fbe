// What the parts of the device share.
//
// PyTorch's own C++ asks a device for memory, streams, events and generators. These files answer, and pass on to Python
// whatever must reach the simulated runtime. hooks.py has the functions that they call.

#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/AutogradState.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <pybind11/pybind11.h>

namespace npudbg {

namespace py = pybind11;

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr int MOST_DEVICES = 128;

// What is current on one thread. A stream is known by its id, which is 0 for a device's default stream.
struct Current {
    c10::DeviceIndex device = 0;
    c10::StreamId streams[MOST_DEVICES] = {};
};
inline thread_local Current current;

inline c10::DeviceIndex index_of(c10::Device device) {
    return device.has_index() ? device.index() : current.device;
}

// The module hooks.py. It is never released, since tensors may die after the interpreter has.
inline py::handle hooks;

// Calls a function of hooks.py from any thread.
template <typename Result = void, typename... Arguments>
Result ask(const char *name, Arguments... arguments) {
    py::gil_scoped_acquire gil;
    return hooks.attr(name)(arguments...).template cast<Result>();
}

// Runs Python code from a destructor, where an exception may be pending and none may be thrown.
template <typename Body>
void quietly(Body body) noexcept {
    if (!Py_IsInitialized()) {
        return;
    }
    py::gil_scoped_acquire gil;
    py::error_scope pending;
    try {
        body();
    } catch (py::error_already_set &error) {
        error.discard_as_unraisable("npudbg's PyTorch device");
    }
}

// A backward pass must run on the thread that asked for it, or its calls would have no stack and no virtual clock.
inline void keep_backward_on_this_thread() {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

// memory.cpp
c10::Allocator *device_allocator();
c10::Allocator *pinned_allocator();
c10::DataPtr data_of(py::handle block, c10::Device device);
py::object block_of(const c10::DataPtr &data);
void reallocate(const c10::Storage &storage, size_t size_bytes);

// generators.cpp
inline bool is_capturing = false;
at::Generator new_generator(c10::DeviceIndex device);
const at::Generator &default_generator(c10::DeviceIndex device);

}  // namespace npudbg
