// Turns the arguments of an operator into data: a signature in JSON, the tensors' addresses, and the numbers.
//
// The signature holds all that decides the results' shapes and the argument checks, so Python can remember those by
// it. Addresses and numbers, such as a learning rate, change from call to call and are kept apart.
// kernels/pytorch/calls.py has the types that read it.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "device.h"

namespace npudbg {

inline const std::string &name_of(c10::ScalarType dtype) {
    static std::string names[int(c10::ScalarType::NumOptions)];
    std::string &name = names[int(dtype)];
    if (name.empty()) {
        name = c10::getDtypeNames(dtype).first;
    }
    return name;
}

// Numbers of one range pass and fail the same argument checks, such as whether they fit a type or are a probability.
inline int range_of(double number) {
    static const double ends[] = {0, 1 - 1e-16, 1, 127, 255, 32767, 65504, 2147483647, 3.3895e38, 3.40283e38, 1.7e308};
    if (std::isnan(number)) {
        return 100;
    }
    int range = std::lower_bound(std::begin(ends), std::end(ends), std::abs(number)) - std::begin(ends);
    return number < 0 ? -range : range;
}

inline bool is_written(const c10::Argument &argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
}

// Whether an argument is a Scalar, or a list of them, as opposed to an integer such as an axis.
inline bool takes_scalars(const c10::TypePtr &type) {
    auto inner = type->containedTypes();
    return inner.empty() ? type->kind() == c10::TypeKind::NumberType : takes_scalars(inner[0]);
}

[[noreturn]] inline void refuse_mixed(c10::Device one, c10::Device other) {
    TORCH_CHECK(
        false,
        "Expected all tensors to be on the same device, but found at least two devices, ", one, " and ", other, "!"
    );
}

// The caller must hold the GIL for as long as this lives.
struct Signature {
    std::string text;
    std::vector<at::Tensor> tensors;
    std::vector<bool> are_written;
    py::list pointers;
    py::list numbers;
    c10::DeviceIndex device = -1;
    bool takes_generator = false;
    std::optional<at::Generator> generator;

    Signature(const c10::FunctionSchema &schema, c10::ArrayRef<c10::IValue> values) {
        text.reserve(512);
        text += "{\"name\":\"" + schema.name() + "\",\"overload\":\"" + schema.overload_name();
        text += "\",\"default_dtype\":\"" + name_of(c10::get_default_dtype_as_scalartype()) + "\",\"arguments\":[";
        for (size_t at = 0; at < values.size(); at++) {
            text += at ? "," : "";
            add(schema.arguments()[at], values[at]);
        }
        text += "]}";
        if (device < 0) {
            device = current.device;
        }
    }

  private:
    void use_device(c10::DeviceIndex index) {
        if (device >= 0 && device != index) {
            refuse_mixed(c10::Device(NPU, device), c10::Device(NPU, index));
        }
        device = index;
    }

    void add_integer(int64_t value) {
        char digits[24];
        text.append(digits, std::to_chars(digits, digits + sizeof(digits), value).ptr);
    }

    void add_integers(c10::IntArrayRef values) {
        text += '[';
        for (size_t at = 0; at < values.size(); at++) {
            text += at ? "," : "";
            add_integer(values[at]);
        }
        text += ']';
    }

    void add_string(std::string_view value) {
        text += '"';
        for (unsigned char letter : value) {
            char escape[8];
            bool is_plain = letter >= ' ' && letter != '"' && letter != '\\';
            text.append(escape, std::snprintf(escape, sizeof(escape), is_plain ? "%c" : "\\u%04x", letter));
        }
        text += '"';
    }

    // `dtype` is empty unless the number came as a tensor on the host.
    void add_number(const c10::Scalar &value, const std::string &dtype, bool is_wrapped = false) {
        text += "{\"type\":\"number\",\"index\":";
        add_integer(numbers.size());
        if (value.isComplex()) {
            text += ",\"kind\":\"complex\"";
            numbers.append(value.toComplexDouble().real());
            numbers.append(value.toComplexDouble().imag());
        } else if (value.isFloatingPoint()) {
            text += ",\"kind\":\"float\"";
            numbers.append(value.toDouble());
        } else if (value.isBoolean()) {
            text += ",\"kind\":\"bool\"";
            numbers.append(value.toBool());
        } else {
            text += ",\"kind\":\"int\"";
            numbers.append(value.toLong());
        }
        text += ",\"range\":";
        add_integer(range_of(value.toComplexDouble().real()));
        text += dtype.empty() ? "" : ",\"dtype\":\"" + dtype + "\"";
        text += is_wrapped ? ",\"is_wrapped\":true}" : "}";
    }

    void add_tensor(const at::Tensor &tensor, bool is_changed) {
        if (tensor.is_cpu() && tensor.dim() == 0 && !is_changed) {
            add_number(tensor.item(), name_of(tensor.scalar_type()), tensor.unsafeGetTensorImpl()->is_wrapped_number());
            return;
        }
        if (tensor.device().type() != NPU) {
            refuse_mixed(c10::Device(NPU, device < 0 ? current.device : device), tensor.device());
        }
        use_device(tensor.device().index());
        size_t reach_bytes = at::detail::computeStorageNbytes(
            tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset()
        );
        TORCH_CHECK(
            reach_bytes <= tensor.storage().nbytes(),
            "A tensor of shape ", tensor.sizes(), " reaches past its storage, which was shrunk"
        );
        text += "{\"type\":\"tensor\",\"dtype\":\"" + name_of(tensor.scalar_type()) + "\",\"shape\":";
        add_integers(tensor.sizes());
        text += ",\"strides\":";
        add_integers(tensor.strides());
        text += tensor.is_conj() ? ",\"is_conjugate\":true" : "";
        text += tensor.is_neg() ? ",\"is_negative\":true" : "";
        text += is_changed && tensor.requires_grad() && tensor.is_leaf() ? ",\"is_weight\":true}" : "}";
        tensors.push_back(tensor);
        are_written.push_back(is_changed);
        pointers.append(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));
    }

    void add(const c10::Argument &argument, const c10::IValue &value) {
        if (value.isTensor() && value.toTensor().defined()) {
            add_tensor(value.toTensor(), is_written(argument));
        } else if (value.isGenerator() || (value.isNone() && argument.name() == "generator")) {
            takes_generator = true;
            generator = value.toOptional<at::Generator>();
            text += "{\"type\":\"generator\"}";
        } else if (value.isNone() || value.isTensor()) {
            text += "null";
        } else if (value.isBool()) {
            text += value.toBool() ? "true" : "false";
        } else if (value.isInt() && !takes_scalars(argument.type())) {
            add_integer(value.toInt());
        } else if (value.isScalar()) {
            add_number(value.toScalar(), "");
        } else if (value.isString()) {
            add_string(value.toStringView());
        } else if (value.isDevice()) {
            if (value.toDevice().type() == NPU) {
                use_device(index_of(value.toDevice()));
            }
            text += "{\"type\":\"device\"}";
        } else {
            TORCH_CHECK_NOT_IMPLEMENTED(
                value.isList(), "npudbg does not support the argument `", argument.name(), "` of type ", value.tagKind()
            );
            text += '[';
            for (const c10::IValue &item : value.toListRef()) {
                text += text.back() == '[' ? "" : ",";
                add(argument, item);
            }
            text += ']';
        }
    }
};

}  // namespace npudbg
