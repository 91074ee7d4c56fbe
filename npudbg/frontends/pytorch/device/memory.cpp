// Storage on the device and in pinned memory. Each piece belongs to a `Block` of storage.py, which it keeps alive.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

#include "device.h"

namespace npudbg {

static void drop_block(void *block) {
    quietly([block] { hooks.attr("drop")(py::reinterpret_steal<py::object>(static_cast<PyObject *>(block))); });
}

c10::DataPtr data_of(py::handle block, c10::Device device) {
    if (block.is_none()) {
        return {nullptr, device};
    }
    void *pointer = reinterpret_cast<void *>(block.attr("pointer").cast<uintptr_t>());
    return {pointer, block.inc_ref().ptr(), drop_block, device};
}

py::object block_of(const c10::DataPtr &data) {
    if (data.get_deleter() != drop_block) {
        return py::none();
    }
    return py::reinterpret_borrow<py::object>(static_cast<PyObject *>(data.get_context()));
}

struct DeviceAllocator : c10::Allocator {
    c10::DataPtr allocate(size_t size_bytes) override {
        keep_backward_on_this_thread();
        int device = current.device;
        py::gil_scoped_acquire gil;
        py::object block = hooks.attr("allocate")(size_bytes, device, current.streams[device]);
        return data_of(block, c10::Device(NPU, device));
    }

    void copy_data(void *target, const void *source, size_t size_bytes) const override {
        ask("copy_bytes", uintptr_t(source), uintptr_t(target), size_bytes, int(current.device));
    }
};

struct PinnedAllocator : c10::Allocator {
    c10::DataPtr allocate(size_t size_bytes) override {
        py::gil_scoped_acquire gil;
        return data_of(hooks.attr("allocate_pinned")(size_bytes), c10::kCPU);
    }

    void copy_data(void *target, const void *source, size_t size_bytes) const override {
        std::memcpy(target, source, size_bytes);
    }
};

c10::Allocator *device_allocator() {
    static auto *allocator = new DeviceAllocator;
    return allocator;
}

c10::Allocator *pinned_allocator() {
    static auto *allocator = new PinnedAllocator;
    return allocator;
}

// Moves a storage into a new block, with the bytes that both have room for.
void reallocate(const c10::Storage &storage, size_t size_bytes) {
    c10::DeviceGuard on_its_device(storage.device());
    c10::DataPtr fresh = device_allocator()->allocate(size_bytes);
    if (size_t kept_bytes = std::min(size_bytes, storage.nbytes())) {
        device_allocator()->copy_data(fresh.get(), storage.data(), kept_bytes);
    }
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size_bytes);
}

// Gives a tensor another shape, and its storage more room if that needs it.
static void reshape(const at::Tensor &tensor, c10::IntArrayRef shape, c10::IntArrayRef strides) {
    size_t needed_bytes = at::detail::computeStorageNbytes(shape, strides, tensor.itemsize(), tensor.storage_offset());
    if (needed_bytes > tensor.storage().nbytes()) {
        reallocate(tensor.storage(), needed_bytes);
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
}

static const at::Tensor &resize(
    const at::Tensor &tensor, c10::IntArrayRef shape, std::optional<c10::MemoryFormat> format
) {
    if (tensor.sizes() != shape || format) {
        auto model = at::detail::empty_meta(shape, tensor.scalar_type(), format);
        reshape(tensor, shape, model.strides());
    }
    return tensor;
}

static c10::Device checked_device(std::optional<c10::Device> device, std::optional<bool> is_pinned) {
    TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
    return c10::Device(NPU, index_of(device.value_or(NPU)));
}

static const c10::DispatchKeySet ON_NPU(c10::DispatchKey::PrivateUse1);

static at::Tensor empty(
    c10::IntArrayRef shape,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> is_pinned,
    std::optional<c10::MemoryFormat> format
) {
    c10::DeviceGuard on_its_device(checked_device(device, is_pinned));
    return at::detail::empty_generic(shape, device_allocator(), ON_NPU, c10::dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(
    c10::IntArrayRef shape,
    c10::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> is_pinned
) {
    c10::DeviceGuard on_its_device(checked_device(device, is_pinned));
    return at::detail::empty_strided_generic(shape, strides, device_allocator(), ON_NPU, c10::dtype_or_default(dtype));
}

static void record_stream(at::Tensor &tensor, c10::Stream stream) {
    c10::impl::getDeviceGuardImpl(NPU)->recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

static void register_memory(torch::Library &aten) {
    c10::SetAllocator(NPU, device_allocator());
    aten.impl("empty.memory_format", empty);
    aten.impl("empty_strided", empty_strided);
    aten.impl("resize_", resize);
    aten.impl("record_stream", record_stream);
}

}  // namespace npudbg
