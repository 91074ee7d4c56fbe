// A TensorFlow operator that adds two float tensors on the NPU. With `wait` false, it forgets to synchronise.
#include <acl/acl.h>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

#define CHECK_ACL(call) OP_REQUIRES(context, (call) == ACL_SUCCESS, absl::InternalError(aclGetRecentErrMsg()))

class DeviceAdd : public tensorflow::OpKernel {
  public:
    explicit DeviceAdd(tensorflow::OpKernelConstruction *context) : OpKernel(context) {
        OP_REQUIRES_OK(context, context->GetAttr("wait", &waits_));
    }

    void Compute(tensorflow::OpKernelContext *context) override {
        const tensorflow::Tensor &left = context->input(0), &right = context->input(1);
        OP_REQUIRES(context, left.shape() == right.shape(), absl::InvalidArgumentError("the shapes differ"));
        tensorflow::Tensor *sum;
        OP_REQUIRES_OK(context, context->allocate_output(0, left.shape(), &sum));
        size_t size = left.TotalBytes();
        void *buffers[2];
        aclrtStream stream;

        CHECK_ACL(aclrtSetDevice(0));  // TensorFlow may call this on any of its threads.
        CHECK_ACL(aclrtCreateStream(&stream));
        for (int i = 0; i < 2; i++) {
            CHECK_ACL(aclrtMalloc(&buffers[i], size, ACL_MEM_MALLOC_HUGE_FIRST));
            CHECK_ACL(aclrtMemcpy(buffers[i], size, context->input(i).data(), size, ACL_MEMCPY_HOST_TO_DEVICE));
        }
        CHECK_ACL(aclrtReduceAsync(buffers[0], buffers[1], size, ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_FLOAT, stream, nullptr));
        if (waits_) CHECK_ACL(aclrtSynchronizeStream(stream));
        CHECK_ACL(aclrtMemcpy(sum->data(), size, buffers[0], size, ACL_MEMCPY_DEVICE_TO_HOST));
        CHECK_ACL(aclrtDestroyStream(stream));
        for (void *buffer : buffers) CHECK_ACL(aclrtFree(buffer));
        CHECK_ACL(aclrtResetDevice(0));
    }

  private:
    bool waits_;
};

REGISTER_OP("DeviceAdd")
    .Input("left: float")
    .Input("right: float")
    .Attr("wait: bool")
    .Output("sum: float")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);
REGISTER_KERNEL_BUILDER(Name("DeviceAdd").Device(tensorflow::DEVICE_CPU), DeviceAdd);
