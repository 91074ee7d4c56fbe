import importlib.util
import json
from pathlib import Path

import pytest
from native_programs import PRELUDE, findings
from support import batch, line_of, npudbg, sql

from npudbg.kernels.aclnn import DEFINITIONS

HERE = Path(__file__).parent
KIT = (
    PRELUDE
    + r"""#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_cat.h>
#include <aclnnop/aclnn_index_copy.h>
#include <aclnnop/aclnn_index_select.h>
#include <aclnnop/aclnn_matmul.h>
#include <aclnnop/aclnn_trans_matmul_weight.h>
#include <vector>
aclrtStream stream, other;
uint64_t size;
aclOpExecutor *executor;
std::vector<void *> buffers;
void *allocate(size_t bytes) {
    void *address;
    OK(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return address;
}
void *kept(size_t bytes) { return buffers.emplace_back(allocate(bytes)); }
template <typename T> void *upload(std::vector<T> values) {
    size_t bytes = values.size() * sizeof(T);
    void *address = kept(bytes);
    OK(aclrtMemcpy(address, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE));
    return address;
}
aclTensor *tensor(void *address, std::vector<int64_t> shape, aclDataType dtype = ACL_FLOAT) {
    size_t rank = shape.size();
    return aclCreateTensor(shape.data(), rank, dtype, nullptr, 0, ACL_FORMAT_ND, shape.data(), rank, address);
}
aclTensor *square() { return tensor(upload<float>({1, 2, 3, 4}), {2, 2}); }
aclTensor *row_number(int64_t row) { return tensor(upload<int64_t>({row}), {1}, ACL_INT64); }
float first_of(void *address) {
    float value;
    OK(aclrtSynchronizeStream(stream));
    OK(aclrtMemcpy(&value, 4, address, 4, ACL_MEMCPY_DEVICE_TO_HOST));
    return value;
}
void run();
int main() {
    OK(aclnnInit(nullptr));
    OK(aclrtSetDevice(0));
    OK(aclrtCreateStream(&stream));
    OK(aclrtCreateStream(&other));
    run();
    aclrtSynchronizeDevice();
    for (void *address : buffers) aclrtFree(address);
    aclrtDestroyStream(stream);
    aclrtDestroyStream(other);
    aclrtResetDevice(0);
    OK(aclnnFinalize());
}
"""
)


def test_each_operator_gives_what_pytorch_does_on_dense_tensors_and_on_views(toolkit):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0")
    done = npudbg("run", "-o", "t.db", HERE / "cases_of_aclnn.py", toolkit.root)
    report = json.loads(done.stdout)
    assert report["failures"] == []
    assert report["tested"] == sorted(DEFINITIONS)
    assert sql("t.db", "SELECT message FROM findings") == []
    assert json.loads(npudbg("replay", "--json", "t.db").stdout)["identical"]


def test_host_objects_and_repeatable_executors(toolkit):
    source = """
        void run() {
            float two = 2;
            void *sums = kept(16), *elsewhere = kept(16);
            int64_t shape[] = {2, 2}, strides[] = {1, 2}, storage = 5, *found, offset;
            aclTensor *a = square(), *out = tensor(sums, {2, 2});
            void *data = upload<float>({0, 10, 20, 30, 40});
            aclTensor *b = aclCreateTensor(shape, 2, ACL_FLOAT, strides, 1, ACL_FORMAT_ND, &storage, 1, data);
            aclScalar *alpha = aclCreateScalar(&two, ACL_FLOAT);
            two = 99;
            EXPECT(aclCreateScalar(nullptr, ACL_FLOAT), 0);
            EXPECT(aclCreateTensor(nullptr, 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, shape, 2, data), 0);
            OK(aclGetViewStrides(b, &found, &size));
            EXPECT(size * 100 + found[0] * 10 + found[1], 212);
            delete[] found;
            OK(aclGetStorageShape(b, &found, &size));
            EXPECT(size * 10 + found[0], 15);
            delete[] found;
            OK(aclGetViewOffset(b, &offset));
            EXPECT(offset, 1);
            EXPECT(aclGetViewShape(nullptr, &found, &size), ACLNN_ERR_PARAM_NULLPTR);
            EXPECT(aclnnAddGetWorkspaceSize(a, b, alpha, out, nullptr, &executor), 161001);
            EXPECT(aclnnAddGetWorkspaceSize(a, (aclTensor *)alpha, alpha, out, &size, &executor), 161002);
            EXPECT(aclSetAclOpExecutorRepeatable(nullptr), 561103);
            OK(aclnnCalculateMatmulWeightSizeV2(aclCreateIntArray(shape, 2), ACL_INT8, &size));
            EXPECT(size, 16 * 32);

            OK(aclnnAddGetWorkspaceSize(a, a, alpha, out, &size, &executor));
            EXPECT(size, 0);
            EXPECT(aclnnAdd(nullptr, 0, executor, (aclrtStream)alpha), 361001);
            OK(aclnnAddGetWorkspaceSize(a, b, alpha, out, &size, &executor));
            OK(aclSetAclOpExecutorRepeatable(executor));
            void *workspace = kept(size);
            for (int round = 0; round < 3; round++) OK(aclnnAdd(workspace, size, executor, stream));
            EXPECT(first_of(sums), 21);
            EXPECT(aclSetInputTensorAddr(executor, 2, a, data), 161002);
            OK(aclSetInputTensorAddr(executor, 0, a, sums));
            OK(aclSetOutputTensorAddr(executor, 0, out, elsewhere));
            OK(aclnnAdd(workspace, size, executor, stream));
            EXPECT(first_of(elsewhere), 41);
            OK(aclDestroyAclOpExecutor(executor));

            aclTensor *members[] = {square(), square()};
            aclTensorList *list = aclCreateTensorList(members, 2);
            void *joined = kept(32);
            int64_t longer[] = {4, 2};
            OK(aclInitTensor(out, longer, 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, longer, 2, joined));
            OK(aclnnCatGetWorkspaceSize(list, 0, out, &size, &executor));
            OK(aclSetAclOpExecutorRepeatable(executor));
            OK(AclSetDynamicInputTensorAddr(executor, 0, 0, list, elsewhere));
            OK(aclnnCat(nullptr, 0, executor, stream));
            OK(aclDestroyTensorList(list));
            OK(aclDestroyTensor(nullptr));
            EXPECT(first_of(joined), 41);
        }
    """
    program = toolkit.build("objects.cpp", source, "-g", "-std=c++17", "-Wall", "-Werror", "-lopapi", prelude=KIT)
    npudbg("run", "-o", "t.db", program)
    assert sql("t.db", "SELECT message FROM findings") == []
    assert sql("t.db", "SELECT DISTINCT card_name FROM tasks WHERE op_type = 'aclnnAdd'") == [
        ("aclnnAdd_AddAiCore_Add",)
    ]
    assert batch("t.db", "break op Add", "continue", "print out0")[-1]["values"] == [[21, 62], [43, 84]]
    assert json.loads(npudbg("replay", "--json", "t.db").stdout)["identical"]


MISTAKES = """
    void plan() { OK(aclnnMatmulGetWorkspaceSize(square(), square(), square(), 0, &size, &executor)); }
    void run() {
        bool is_fixed = getenv("FIXED");
        plan();
        OK(aclnnMatmul(kept(size), is_fixed ? size : size / 2, executor, stream));  // said to be small
        if (is_fixed) plan();
        EXPECT(aclnnMatmul(kept(size), size, executor, stream), is_fixed ? 0 : 161002);  // twice
        plan();
        void *small = kept(is_fixed ? size : size - 64);
        OK(aclnnMatmul(small, size, executor, stream));  // is small
        plan();
        void *shared = kept(size);
        OK(aclnnMatmul(shared, size, executor, stream));
        if (is_fixed) OK(aclrtSynchronizeStream(stream));
        plan();
        OK(aclnnMatmul(shared, size, executor, other));  // shared
        OK(aclrtSynchronizeDevice());

        aclTensor *member = square();
        OK(aclDestroyTensorList(aclCreateTensorList(&member, 1)));
        if (!is_fixed) EXPECT(aclDestroyTensor(member), 161002);  // in a list

        aclTensor *cache = tensor(kept(32), {4, 2}), *row = tensor(upload<float>({1, 2}), {1, 2});
        for (int64_t at : {1, 2}) {
            OK(aclnnInplaceIndexCopyGetWorkspaceSize(cache, 0, row_number(at), row, &size, &executor));
            OK(aclnnInplaceIndexCopy(nullptr, 0, executor, at == 1 ? stream : other));
        }
        aclTensor *read = tensor(kept(8), {1, 2});
        OK(aclnnIndexSelectGetWorkspaceSize(cache, 0, row_number(is_fixed ? 1 : 3), read, &size, &executor));
        OK(aclnnIndexSelect(nullptr, 0, executor, stream));  // unwritten

        plan();
        void *early = allocate(size);
        OK(aclnnMatmul(early, size, executor, stream));  // early
        if (is_fixed) OK(aclrtSynchronizeStream(stream));
        OK(aclrtFree(early));
    }
"""


def test_mistakes_with_workspaces_and_executors_are_found_and_their_fixes_are_clean(toolkit, monkeypatch):
    program = toolkit.build("mistakes.cpp", MISTAKES, "-g", "-std=c++17", prelude=KIT)
    expected = {
        "// said to be small": (
            "out-of-bounds",
            "gets a workspace of 12,288 bytes, but its first phase asked for 24,576",
        ),
        "// twice": ("use-after-free", "uses an aclOpExecutor that was freed by its launch at mistakes.cpp"),
        "// is small": ("out-of-bounds", "The workspace of aclnnMatmul"),
        "// shared": ("stream-race", "aclnnMatmul on stream 2"),
        "// in a list": ("bad-free", "destroys an aclTensor that was destroyed with its list"),
        "// unwritten": ("uninitialized-read", "in0 of aclnnIndexSelect"),
        "// early": ("use-after-free", "as its workspace"),
    }
    found = findings(program)
    assert sorted(finding["kind"] for finding in found) == sorted(kind for kind, _ in expected.values())
    for comment, (kind, text) in expected.items():
        line = line_of(program.with_suffix(".cpp"), comment)
        there = [one for one in found if line in [site["stack"][0]["line"] for site in one["sites"][:2]]]
        assert [one["kind"] for one in there if text in one["message"]] == [kind], comment
    monkeypatch.setenv("FIXED", "1")
    assert findings(program, status=0) == []
