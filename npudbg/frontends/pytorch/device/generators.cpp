// The device's generators. As on a card, each is a seed and an offset, and every random operator moves the offset on.

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>
#include <memory>

#include "device.h"

namespace npudbg {

constexpr uint64_t OFFSET_STEP = 4;

struct Position {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
};

struct NpuGenerator : c10::GeneratorImpl {
    // Generators share a position after `graphsafe_get_state` or `graphsafe_set_state`.
    std::shared_ptr<Position> position;

    NpuGenerator(c10::DeviceIndex device, std::shared_ptr<Position> start)
        : GeneratorImpl(c10::Device(NPU, device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
          position(std::move(start)) {}

    uint64_t current_seed() const override {
        return position->seed;
    }

    void set_current_seed(uint64_t seed) override {
        if (is_capturing) {
            TORCH_CHECK(seed == position->seed, "A generator cannot get another seed during the capture of a graph.");
            return;
        }
        *position = {seed, 0};
    }

    uint64_t seed() override {
        set_current_seed(c10::detail::getNonDeterministicRandom(true));
        return position->seed;
    }

    uint64_t get_offset() const override {
        return position->offset;
    }

    void set_offset(uint64_t offset) override {
        TORCH_CHECK(offset % OFFSET_STEP == 0, "offset must be a multiple of 4");
        position->offset = offset;
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        auto state = at::detail::empty_cpu({int64_t(sizeof(Position))}, c10::ScalarType::Byte);
        std::memcpy(state.mutable_data_ptr(), position.get(), sizeof(Position));
        return state.getIntrusivePtr();
    }

    void set_state(const c10::TensorImpl &state) override {
        at::detail::check_rng_state(state);
        size_t size_bytes = state.numel();
        TORCH_CHECK(size_bytes == sizeof(Position) || size_bytes == sizeof(uint64_t), "RNG state is wrong size");
        uint64_t given[2] = {};
        std::memcpy(given, state.data(), size_bytes);
        set_current_seed(given[0]);
        set_offset(given[1]);
    }

    c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
        return c10::make_intrusive<NpuGenerator>(device().index(), position);
    }

    void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl> &other) override {
        TORCH_CHECK(other->device().type() == NPU, "Expected a generator of the npu, not of ", other->device());
        position = static_cast<NpuGenerator &>(*other).position;
    }

    GeneratorImpl *clone_impl() const override {
        TORCH_CHECK(!is_capturing, "A generator cannot be made during the capture of a graph.");
        return new NpuGenerator(device().index(), std::make_shared<Position>(*position));
    }
};

at::Generator new_generator(c10::DeviceIndex device) {
    return at::make_generator<NpuGenerator>(device < 0 ? current.device : device, std::make_shared<Position>());
}

const at::Generator &default_generator(c10::DeviceIndex device) {
    static auto *generators = new std::array<at::Generator, MOST_DEVICES>;
    at::Generator &generator = generators->at(device < 0 ? current.device : device);
    if (!generator.defined()) {
        generator = new_generator(device);
    }
    return generator;
}

}  // namespace npudbg
