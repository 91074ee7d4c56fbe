// A PyTorch operator that copies the first rows of a tensor with AscendCL, on the stream that it is given.
#include <ATen/core/Tensor.h>
#include <acl/acl.h>
#include <torch/library.h>

static void copy_rows(const at::Tensor &target, const at::Tensor &source, int64_t stream) {
    TORCH_CHECK(source.is_contiguous() && target.is_contiguous(), "copy_rows needs contiguous tensors");
    size_t size = target.nbytes();
    aclError code = aclrtMemcpyAsync(target.data_ptr(), size, source.data_ptr(), size, ACL_MEMCPY_DEVICE_TO_DEVICE,
                                     reinterpret_cast<aclrtStream>(stream));
    TORCH_CHECK(code == ACL_SUCCESS, "aclrtMemcpyAsync gave ", code, ": ", aclGetRecentErrMsg());
}

TORCH_LIBRARY(example, library) { library.def("copy_rows(Tensor(a!) target, Tensor source, int stream) -> ()", copy_rows); }
