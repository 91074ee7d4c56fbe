// The kernel of every operator on the npu. It computes nothing: it has Python queue a task, and makes the results.

#include <ATen/MemoryOverlap.h>
#include <ATen/SequenceNumber.h>
#include <ATen/TracerMode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/Generator.h>
#include <torch/library.h>

#include "signature.h"

namespace npudbg {

// The first item of a result's description. signatures.py has the same numbers.
enum ResultKind { ARGUMENT, NEW_TENSOR, LIST, VALUE };

static std::vector<int64_t> integers_in(py::handle values) {
    std::vector<int64_t> found;
    for (py::handle value : values) {
        found.push_back(value.cast<int64_t>());
    }
    return found;
}

static c10::IValue plain_value(py::handle value) {
    if (value.is_none()) {
        return {};
    }
    if (py::isinstance<py::bool_>(value)) {
        return value.cast<bool>();
    }
    if (py::isinstance<py::int_>(value)) {
        return value.cast<int64_t>();
    }
    if (py::isinstance<py::str>(value)) {
        return value.cast<std::string>();
    }
    return value.cast<double>();
}

// Makes an operator's results from Python's descriptions of them, and from the blocks that it has allocated.
struct Results {
    c10::ArrayRef<c10::IValue> arguments;
    c10::Device device;
    py::list blocks;
    size_t blocks_used = 0;

    at::Tensor new_tensor(const py::tuple &described) {
        size_t size_bytes = described[4].cast<size_t>();
        py::object block = size_bytes ? py::object(blocks[blocks_used++]) : py::none();
        c10::Storage storage(c10::Storage::use_byte_size_t(),
                             size_bytes, data_of(block, device), device_allocator(), /*resizable=*/true);
        auto dtype = c10::scalarTypeToTypeMeta(c10::ScalarType(described[1].cast<int>()));
        at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_NPU, dtype);
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(integers_in(described[2]), integers_in(described[3]));
        return tensor;
    }

    c10::IValue make(const py::tuple &described, const c10::TypePtr &type) {
        int kind = described[0].cast<int>();
        if (kind == ARGUMENT) {
            return arguments[described[1].cast<size_t>()];
        }
        if (kind == NEW_TENSOR) {
            return new_tensor(described);
        }
        if (kind == VALUE) {
            bool is_missing_tensor = described[1].is_none() && type->kind() == c10::TypeKind::TensorType;
            return is_missing_tensor ? at::Tensor() : plain_value(described[1]);
        }
        bool is_optional = type->kind() == c10::TypeKind::OptionalType;
        c10::TypePtr item_type = (is_optional ? type->containedType(0) : type)->containedType(0);
        c10::impl::GenericList items(item_type);
        for (py::handle item : described[1]) {
            items.push_back(make(item.cast<py::tuple>(), item_type));
        }
        return items;
    }
};

// A card takes indices, and a few other small tensors, from the host, and uploads them first.
static void upload_host_tensors(const c10::FunctionSchema &schema, c10::IValue *values) {
    const std::string &name = schema.name();
    bool takes_tensors = name.starts_with("aten::_foreach_") || name.starts_with("aten::_ctc_loss");
    for (size_t at = 1; at < schema.arguments().size(); at++) {
        c10::IValue &value = values[at];
        bool is_indices = schema.arguments()[at].name() == "indices" && value.isList();
        if (!is_indices && !(takes_tensors && value.isTensor() && value.toTensor().dim() > 0)) {
            continue;
        }
        const c10::IValue &first = values[0].isList() ? values[0].toListRef()[0] : values[0];
        if (!first.isTensor() || first.toTensor().is_cpu()) {
            return;
        }
        auto uploaded = [&](const c10::IValue &given) -> c10::IValue {
            bool is_on_host = given.isTensor() && given.toTensor().defined() && given.toTensor().is_cpu();
            return is_on_host ? given.toTensor().to(first.toTensor().device()) : given;
        };
        if (is_indices) {
            c10::impl::GenericList indices(value.toList().elementType());
            for (const c10::IValue &index : value.toListRef()) {
                indices.push_back(uploaded(index));
            }
            value = indices;
        } else {
            value = uploaded(value);
        }
    }
}

// Whether operands overlap depends on their addresses, so no signature can tell.
static void refuse_overlaps(const Signature &signature) {
    for (size_t target = 0; target < signature.tensors.size(); target++) {
        for (size_t other = 0; signature.are_written[target] && other < signature.tensors.size(); other++) {
            at::assert_no_partial_overlap(signature.tensors[target], signature.tensors[other]);
        }
    }
}

// Autograd leaves it to the kernels to mark the tensors of a list as changed.
static void mark_lists_changed(const c10::FunctionSchema &schema, c10::ArrayRef<c10::IValue> values) {
    for (size_t at = 0; at < values.size(); at++) {
        if (values[at].isTensorList() && is_written(schema.arguments()[at])) {
            for (const c10::IValue &item : values[at].toListRef()) {
                if (!item.toTensor().is_inference()) {
                    item.toTensor().unsafeGetTensorImpl()->bump_version();
                }
            }
        }
    }
}

static at::Generator generator_for(const c10::FunctionSchema &schema, const Signature &signature) {
    if (!signature.takes_generator && schema.name() != "aten::native_dropout") {
        return {};
    }
    if (!signature.generator || !signature.generator->defined()) {
        return default_generator(signature.device);
    }
    auto type = signature.generator->device().type();
    TORCH_CHECK(type == NPU, "Expected a 'npu' device type for generator but found '", type, "'");
    return *signature.generator;
}

// Does what Python needs before it can launch: resizes an `out=`, or moves a tensor of an earlier simulation in.
static void prepare(const Signature &signature, py::handle requests) {
    for (py::handle item : requests) {
        auto request = item.cast<py::tuple>();
        const at::Tensor &tensor = signature.tensors.at(request[0].cast<size_t>());
        if (request.size() == 1) {
            reallocate(tensor.storage(), tensor.storage().nbytes());
        } else {
            reshape(tensor, integers_in(request[1]), integers_in(request[2]));
        }
    }
}

// Returns false if the arguments had to be prepared first, so that it must be called again.
static bool try_launch(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> values, torch::jit::Stack &results) {
    const c10::FunctionSchema &schema = op.schema();
    py::gil_scoped_acquire gil;
    Signature signature(schema, values);
    if (op.hasTag(at::Tag::pointwise) || schema.name() == "npudbg::copy_") {
        refuse_overlaps(signature);
    }
    at::Generator generator = generator_for(schema, signature);
    py::object given_generator = py::none();
    if (generator.defined()) {
        signature.numbers.append(generator.current_seed());
        signature.numbers.append(generator.get_offset());
        given_generator = py::reinterpret_steal<py::object>(THPGenerator_Wrap(generator));
    }
    int device = signature.device;
    c10::StreamId stream = current.streams[device];
    py::tuple answer = hooks.attr("launch")(
        py::bytes(signature.text), signature.pointers, signature.numbers, device, stream, given_generator
    );
    if (answer[0].is_none()) {
        prepare(signature, answer[1]);
        return false;
    }
    if (generator.defined()) {
        generator.set_offset(generator.get_offset() + OFFSET_STEP);
    }
    Results maker{values, c10::Device(NPU, device), answer[1]};
    for (py::handle described : answer[0]) {
        results.push_back(maker.make(described.cast<py::tuple>(), schema.returns()[results.size()].type()));
    }
    return true;
}

// TorchScript's tracer does not record a convolution, but the inner operator that PyTorch's own devices call for it.
static void trace_convolution(torch::jit::Stack *stack) {
    torch::jit::push(*stack, /*benchmark=*/false, /*deterministic=*/false, /*cudnn_enabled=*/true, /*allow_tf32=*/true);
    c10::Dispatcher::singleton().findSchemaOrThrow("aten::_convolution", "").callBoxed(stack);
}

static void launch(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    if (at::tracer::impl::is_dispatch_enabled() && op.schema().name() == "aten::convolution") {
        return trace_convolution(stack);
    }
    keep_backward_on_this_thread();
    size_t count = op.schema().arguments().size();
    upload_host_tensors(op.schema(), stack->data() + stack->size() - count);
    c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, count);
    torch::jit::Stack results;
    for (int tries = 1; !try_launch(op, values, results); tries++) {
        TORCH_CHECK(tries < 4, "npudbg cannot settle the shapes of the arguments of ", op.schema().name());
    }
    mark_lists_changed(op.schema(), values);
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results.begin(), results.end());
}

// An operator that only makes a view needs no task, and the CPU's kernel for it touches no data.
static void make_view(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    static thread_local uint64_t noted_node = 0;
    uint64_t newest_node = at::sequence_number::peek();
    if (c10::GradMode::is_enabled() && newest_node != noted_node) {
        noted_node = newest_node;
        ask("note_view");
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace npudbg
