// The current device and stream of each thread, and events. Autograd, `torch.Stream` and `torch.Event` use these.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.h"

namespace npudbg {

// An event is a number that Python has given out, kept in PyTorch's pointer.
static uintptr_t number_of(void *event) {
    return reinterpret_cast<uintptr_t>(event);
}

static c10::Stream stream_on(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(NPU, index_of(device)), id);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override {
        return NPU;
    }

    c10::DeviceIndex deviceCount() const noexcept override {
        int count = 0;
        quietly([&] { count = ask<int>("device_count"); });
        return std::min(count, MOST_DEVICES - 1);
    }

    c10::Device getDevice() const override {
        return c10::Device(NPU, current.device);
    }

    void setDevice(c10::Device device) const override {
        if (index_of(device) != current.device) {
            ask("check_device", int(device.index()));
            current.device = device.index();
        }
    }

    void uncheckedSetDevice(c10::Device device) const noexcept override {
        current.device = index_of(device);
    }

    c10::Device exchangeDevice(c10::Device device) const override {
        c10::Device before = getDevice();
        setDevice(device);
        return before;
    }

    c10::Stream getStream(c10::Device device) const override {
        keep_backward_on_this_thread();
        return stream_on(device, current.streams[index_of(device)]);
    }

    c10::Stream getDefaultStream(c10::Device device) const override {
        return stream_on(device, 0);
    }

    c10::Stream getNewStream(c10::Device device, int priority) const override {
        return stream_on(device, ask<int64_t>("next_stream", int(index_of(device)), priority));
    }

    c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
        return getNewStream(device, is_urgent ? -1 : 0);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        c10::Stream before = getStream(stream.device());
        current.streams[before.device_index()] = stream.id();
        return before;
    }

    void *getStreamNativeHandle(const c10::Stream stream) const override {
        return reinterpret_cast<void *>(ask<uintptr_t>("stream_handle", int(stream.device_index()), stream.id()));
    }

    bool queryStream(const c10::Stream &stream) const override {
        return ask<bool>("is_stream_idle", int(stream.device_index()), stream.id());
    }

    bool isStreamCapturing(const c10::Stream &stream) const override {
        return is_capturing && ask<bool>("is_stream_captured", int(stream.device_index()), stream.id());
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        ask("wait_for_stream", int(stream.device_index()), stream.id());
    }

    void synchronizeDevice(const c10::DeviceIndex device) const override {
        ask("wait_for_device", int(device));
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        py::gil_scoped_acquire gil;
        ask("record_stream", block_of(data), int(stream.device_index()), stream.id());
    }

    void record(void **event, const c10::Stream &stream, const c10::DeviceIndex, const c10::EventFlag) const override {
        auto number = ask<uintptr_t>("record_event", number_of(*event), int(stream.device_index()), stream.id());
        *event = reinterpret_cast<void *>(number);
    }

    void block(void *event, const c10::Stream &stream) const override {
        ask("wait_event", number_of(event), int(stream.device_index()), stream.id());
    }

    bool queryEvent(void *event) const override {
        return ask<bool>("is_event_complete", number_of(event));
    }

    void synchronizeEvent(void *event) const override {
        ask("wait_for_event", number_of(event));
    }

    double elapsedTime(void *start, void *end, const c10::DeviceIndex) const override {
        return ask<double>("elapsed_ms", number_of(start), number_of(end));
    }

    void destroyEvent(void *event, const c10::DeviceIndex) const noexcept override {
        if (event) {
            quietly([event] { ask("drop_event", number_of(event)); });
        }
    }
};

}  // namespace npudbg
