// The backend `hccl` of torch.distributed. PyTorch needs it in C++, and each call goes on to distributed/calls.py.

#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/csrc/utils/pybind.h>

#include "device.h"

namespace npudbg {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// A Python object that may be released on any thread, and after the interpreter has ended.
struct Held {
    explicit Held(py::object object) : handle(object.release()) {}
    Held(const Held &) = delete;

    ~Held() {
        quietly([this] { handle.dec_ref(); });
    }

    template <typename Result = void, typename... Arguments>
    Result call(const char *name, const Arguments &...arguments) const {
        py::gil_scoped_acquire gil;
        return handle.attr(name)(arguments...).template cast<Result>();
    }

    py::handle handle;
};

struct HcclWork : c10d::Work {
    HcclWork(int rank, py::object python_work) : Work(rank), work(std::move(python_work)) {}

    bool isCompleted() override {
        return work.call<bool>("is_completed");
    }

    bool wait(std::chrono::milliseconds) override {
        work.call("wait");
        return true;
    }

    void synchronize() override {
        work.call("wait");
    }

    void blockCurrentStream() override {
        work.call("order_current_stream");
    }

    Tensors result() override {
        return work.call<Tensors>("result");
    }

    int sourceRank() const override {
        return work.call<int>("source_rank");
    }

    uint64_t getSequencenumber() const override {
        return work.call<uint64_t>("sequence_number");
    }

    // The future is complete at once, on a stream that stands at the work's end. So its callbacks run in stream order.
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
        if (!future) {
            auto stream = work.call<c10::Stream>("stream_at_end");
            c10::StreamGuard on_stream(stream);
            future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
            future->markCompleted(result());
        }
        return future;
    }

    Held work;
    c10::intrusive_ptr<c10::ivalue::Future> future;
};

// A reduction as Python gets it: PyTorch's number for it, and the factor of PREMUL_SUM as a number and as a tensor.
using Reduction = std::tuple<int, double, at::Tensor>;

static Reduction reduction_of(const c10d::ReduceOp &op) {
    if (op.op_ != c10d::ReduceOp::PREMUL_SUM) {
        return {op.op_, 1, at::Tensor()};
    }
    auto *factor = static_cast<c10d::PreMulSumSupplement *>(op.supplement_.get());
    return {op.op_, factor->double_factor, factor->tensor_factor};
}

struct Hccl : c10d::Backend {
    Hccl(int rank, int size, py::object python_group) : Backend(rank, size), group(std::move(python_group)) {}

    template <typename... Arguments>
    WorkPointer queue(const char *name, const Arguments &...arguments) {
        py::gil_scoped_acquire gil;
        group.handle.attr("description") = getGroupDesc();
        return c10::make_intrusive<HcclWork>(rank_, group.handle.attr(name)(arguments...));
    }

    WorkPointer broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        return queue("broadcast", tensors, options.rootRank);
    }

    WorkPointer allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        return queue("allreduce", tensors, reduction_of(options.reduceOp));
    }

    WorkPointer allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &options) override {
        return queue("allreduce", tensors, reduction_of(options.reduceOp));
    }

    WorkPointer reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        return queue("reduce", tensors, reduction_of(options.reduceOp), options.rootRank);
    }

    WorkPointer allgather(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &) override {
        return queue("allgather", outputs, inputs);
    }

    WorkPointer _allgather_base(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &) override {
        return queue("allgather_into_tensors", Tensors{output}, Tensors{input});
    }

    WorkPointer allgather_into_tensor_coalesced(
        Tensors &outputs, Tensors &inputs, const c10d::AllgatherOptions &) override {
        return queue("allgather_into_tensors", outputs, inputs);
    }

    WorkPointer gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override {
        return queue("gather", outputs, inputs, options.rootRank);
    }

    WorkPointer scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &options) override {
        return queue("scatter", outputs, inputs, options.rootRank);
    }

    WorkPointer reduce_scatter(
        Tensors &outputs, TensorLists &inputs, const c10d::ReduceScatterOptions &options) override {
        return queue("reduce_scatter", outputs, inputs, reduction_of(options.reduceOp));
    }

    WorkPointer _reduce_scatter_base(
        at::Tensor &output, at::Tensor &input, const c10d::ReduceScatterOptions &options) override {
        return queue("reduce_scatter_tensors", Tensors{output}, Tensors{input}, reduction_of(options.reduceOp));
    }

    WorkPointer reduce_scatter_tensor_coalesced(
        Tensors &outputs, Tensors &inputs, const c10d::ReduceScatterOptions &options) override {
        return queue("reduce_scatter_tensors", outputs, inputs, reduction_of(options.reduceOp));
    }

    WorkPointer alltoall_base(
        at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits, std::vector<int64_t> &input_splits,
        const c10d::AllToAllOptions &) override {
        return queue("alltoall_single", output, input, output_splits, input_splits);
    }

    WorkPointer alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &) override {
        return queue("alltoall", outputs, inputs);
    }

    WorkPointer send(Tensors &tensors, int peer, int) override {
        return queue("transfer", "Send", tensors, peer);
    }

    WorkPointer recv(Tensors &tensors, int peer, int) override {
        return queue("transfer", "Recv", tensors, peer);
    }

    WorkPointer recvAnysource(Tensors &, int) override {
        return queue("receive_from_any");
    }

    WorkPointer barrier(const c10d::BarrierOptions &options) override {
        if (options.device_ids.empty() && getBoundDeviceId()) {
            return queue("barrier", std::vector<int64_t>{getBoundDeviceId()->index()});
        }
        return queue("barrier", options.device_ids);
    }

    bool supportsCoalescing() const override {
        return true;
    }

    void startCoalescing() override {
        group.call("start_batch");
    }

    WorkPointer endCoalescing() override {
        return queue("end_batch");
    }

    const std::string getBackendName() const override {
        return "hccl";
    }

    void setTimeout(std::chrono::milliseconds timeout) override {
        group.call("set_timeout", timeout);
    }

    void setSequenceNumberForGroup() override {}

    uint64_t getSequenceNumberForGroup() override {
        return group.call<uint64_t>("sequence_number");
    }

    void waitForPendingWorks() override {
        group.call("synchronize");
    }

    void shutdown() override {
        group.call("shut_down");
    }

    void abort() override {
        group.call("abort");
    }

    Held group;
};

// DDP warns if a device has no timer for its statistics. This one measures nothing, so it queues no events.
struct NoTimer : c10d::Timer {
    std::optional<int64_t> measureDifference(Event, Event) override {
        return std::nullopt;
    }
};

static void bind_process_group(py::module_ &module) {
    c10d::TimerRegistry()->Register(NPU, [](c10::Device) -> std::unique_ptr<c10d::Timer> {
        return std::make_unique<NoTimer>();
    });
    auto make = [](py::object store, int rank, int size, py::object options) {
        py::object group = py::module_::import("npudbg.frontends.pytorch.distributed.calls").attr("Hccl");
        return c10::make_intrusive<Hccl>(rank, size, group(store, rank, size, options));
    };
    py::class_<Hccl, c10d::Backend, c10::intrusive_ptr<Hccl>>(module, "ProcessGroupHCCL")
        .def(py::init(make), py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("options") = py::none())
        .def_property_readonly("group", [](const Hccl &backend) { return backend.group.handle; });
}

}  // namespace npudbg
