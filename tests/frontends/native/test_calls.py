"""The C API, through programs that check their own results. Each is recorded, checked and replayed."""

import json
from pathlib import Path

import onnx
import pytest
from native_programs import PROGRAMS, assert_clean
from onnx import TensorProto, helper
from support import npudbg, sql


@pytest.fixture(scope="module")
def codes(toolkit):
    trace = toolkit.folder / "codes.db"
    program = toolkit.compile(PROGRAMS / "codes.c", "-g", "-Wall", "-Werror")
    return trace, npudbg("run", "-o", trace, program, cwd=toolkit.folder)


def test_npudbg_adds_nothing_to_the_standard_output(codes):
    assert codes[1].stdout == "done\n"


def test_a_call_that_is_not_simulated_fails_by_name(codes):
    assert "aclrtSetGroup is not simulated" in codes[1].stderr
    caveats = json.loads(npudbg("check", "--json", codes[0], status=1).stdout)["caveats"]
    assert [caveat["kind"] for caveat in caveats] == ["unsupported-call"]


def test_a_null_pointer_leaves_a_row_with_its_code_and_line(codes):
    rows = sql(codes[0], "SELECT result, file, line FROM api_calls WHERE name = 'aclrtMalloc' ORDER BY id LIMIT 1")
    result, file, line = rows[0]
    assert result == 100000
    assert "aclrtMalloc(NULL" in Path(file).read_text().splitlines()[line - 1]


def test_marks_ranges_and_logs_become_spans(codes):
    names = {name for (name,) in sql(codes[0], "SELECT name FROM _span")}
    assert {"step 1", "model: forward", "WARNING: 3 left"} <= names


def test_failed_calls_replay(codes):
    assert json.loads(npudbg("replay", "--json", codes[0]).stdout)["identical"]


def test_the_features_that_only_c_has_give_the_right_values_and_replay(toolkit):
    assert "done" in assert_clean("-o", "features.db", toolkit.compile(PROGRAMS / "features.cpp", "-g"))
    assert json.loads(npudbg("replay", "--json", "features.db").stdout)["identical"]
    assert "Add" in [task["name"] for task in json.loads(Path("graph.json").read_text())]
    assert json.loads(npudbg("memory", "--json", "features.db").stdout)["pools"][0]["peak_reserved_bytes"] < 1 << 30


MODEL = r"""
int main(void) {
    uint32_t model;
    size_t gear_index;
    aclmdlBatch batches;
    aclmdlIODims dims;
    float values[2][3] = {{-1, 2, -3}, {4, -5, 6}};
    aclmdlDesc *desc = aclmdlCreateDesc();
    aclmdlDataset *sides[2] = {aclmdlCreateDataset(), aclmdlCreateDataset()};
    void *memory[3];
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    OK(aclmdlLoadFromFile("relu.om", &model));
    OK(aclmdlGetDesc(desc, model));
    OK(aclmdlGetDynamicBatch(desc, &batches));
    OK(aclmdlGetInputIndexByName(desc, ACL_DYNAMIC_TENSOR_NAME, &gear_index));
    for (int i = 0; i < 3; i++) {
        size_t size = i < 2 ? aclmdlGetInputSizeByIndex(desc, i) : aclmdlGetOutputSizeByIndex(desc, 0);
        OK(aclrtMalloc(&memory[i], size, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclmdlAddDatasetBuffer(sides[i / 2], aclCreateDataBuffer(memory[i], size)));
    }
    OK(aclrtMemcpy(memory[0], sizeof values, values, sizeof values, ACL_MEMCPY_HOST_TO_DEVICE));
    OK(aclmdlSetDynamicBatchSize(model, sides[0], gear_index, 2));
    OK(aclmdlExecute(model, sides[0], sides[1]));
    OK(aclmdlGetCurOutputDims(desc, 0, &dims));
    OK(aclrtMemcpy(values, sizeof values, memory[2], sizeof values, ACL_MEMCPY_DEVICE_TO_HOST));
    printf("gears %zu %lu, %s is %ld by %ld:", batches.batchCount, batches.batch[1], dims.name,
           dims.dims[0], dims.dims[1]);
    for (int i = 0; i < 6; i++) printf(" %g", values[i / 3][i % 3]);
    for (int i = 0; i < 3; i++) OK(aclrtFree(memory[i]));
    OK(aclmdlUnload(model));
    return 0;
}
"""


def test_a_model_with_gears_runs_from_c(toolkit):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xy")
    onnx.save(
        helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])), "relu.onnx"
    )
    npudbg("compile", "relu.onnx", "-o", "relu.om", "--input_shape", "x:-1,3", "--dynamic_batch_size", "2,4")
    assert "gears 2 4, y is 2 by 3: 0 2 0 4 0 6" in assert_clean(toolkit.build("model.c", MODEL))


BOARD = """
int main(void) {
    int *sum, *term;
    OK(aclrtSetDevice(0));
    OK(aclrtMalloc((void **)&sum, 4, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMalloc((void **)&term, 4, ACL_MEM_MALLOC_HUGE_FIRST));
    *sum = 2, *term = 3;
    OK(aclrtReduceAsync(sum, term, 4, ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_INT32, NULL, NULL));
    OK(aclrtSynchronizeStream(NULL));
    EXPECT(*sum, 5);
    OK(aclrtFree(sum));
    return aclrtFree(term);
}
"""


def test_on_a_board_the_program_follows_device_pointers(toolkit):
    program = toolkit.build("board.c", BOARD)
    assert_clean("--run-mode", "device", program)
    assert_clean("--run-mode", "device", "sh", "-c", f"{program} && {program}")
