"""The launch styles, and the three ways to build."""

import json
import shutil
import subprocess

import pytest
from kernel_programs import HOST, bisheng, in_toolkit
from native_programs import PROGRAMS, assert_clean
from support import npudbg

PRINTED = """half 5
count 6, scale 0.5, 2.000000, <<<text>>>
struct 3
DumpTensor: desc=5, addr=0, data_type=int32, position=UB, dump_size=2
[820, 820]
mixed 10 11
long 400010
shared 2.5
"""
KERNEL = """#include "kernel_operator.h"
struct Step { int size; };
extern "C" __global__ __aicore__ void advance(GM_ADDR counter, int times, Step step) {
    *(__gm__ int *)counter += times * step.size * FACTOR;
}
void advance_once(void *stream, uint8_t *counter) { advance<<<1, nullptr, stream>>>(counter, 1, {1}); }
"""
MAIN = """#include <cstdio>
#include "acl/acl.h"
#include "aclrtlaunch_advance.h"
void advance_once(void *stream, uint8_t *counter);
int main(int, char **argv) {
    void *counter, *binary, *function, *arguments, *parameter;
    int value = 0, times = 5, step = 10;
    aclInit(nullptr), aclrtSetDevice(0), aclrtMalloc(&counter, 4, ACL_MEM_MALLOC_HUGE_FIRST);
    aclrtMemset(counter, 4, 0, 4);
    advance_once(nullptr, (uint8_t *)counter);
    ACLRT_LAUNCH_KERNEL(advance)(1, nullptr, counter, 2, &step);
    aclrtBinaryLoadFromFile(argv[1], nullptr, &binary), aclrtBinaryGetFunction(binary, "advance", &function);
    aclrtKernelArgsInit(function, &arguments), aclrtKernelArgsAppend(arguments, &counter, 8, &parameter);
    aclrtKernelArgsAppend(arguments, &times, 4, &parameter), aclrtKernelArgsAppend(arguments, &step, 4, &parameter);
    aclrtKernelArgsFinalize(arguments), aclrtLaunchKernelWithConfig(function, 1, nullptr, nullptr, arguments, nullptr);
    aclrtSynchronizeStream(nullptr), aclrtMemcpy(&value, 4, counter, 4, ACL_MEMCPY_DEVICE_TO_HOST);
    printf("value %d, %d\\n", value, aclrtBinaryGetFunction(binary, "none", &function));
    return aclrtBinaryUnLoad(binary), aclrtFree(counter), aclrtResetDevice(0), aclFinalize();
}
"""
OLDER = """cmake_minimum_required(VERSION 3.16)
project(older)
include($ENV{ASCENDC_CMAKE_DIR}/ascendc.cmake)
ascendc_library(kernels STATIC kernel.cpp)
ascendc_compile_definitions(kernels PRIVATE FACTOR=1)
ascendc_fatbin_library(loaded kernel.cpp)
ascendc_compile_definitions(loaded PRIVATE -DFACTOR=100)
add_executable(main main.cpp)
target_link_libraries(main PRIVATE kernels)
"""
CURRENT = """cmake_minimum_required(VERSION 3.16)
find_package(ASC REQUIRED)
project(current LANGUAGES ASC CXX)
add_executable(demo demo.asc)
target_link_libraries(demo PRIVATE tiling_api register platform m dl)
target_compile_options(demo PRIVATE $<$<COMPILE_LANGUAGE:ASC>:--npu-arch=dav-2201>)
"""


@pytest.mark.slow
def test_the_launch_styles_work_alone_under_npudbg_and_in_a_client(toolkit, tmp_path):
    program = bisheng(toolkit, PROGRAMS.parent / "ascendc" / "launches.asc", output=tmp_path / "launches")
    assert subprocess.run([program], capture_output=True, text=True).stdout == PRINTED
    (tmp_path / "run.sh").write_text(f"{program}; exit $?")
    assert npudbg("run", "-o", "t.db", "run.sh").stdout == PRINTED
    checked = json.loads(npudbg("check", "--json", "t.db").stdout)
    assert checked["findings"] == []
    assert "slow is too long to list whole" in json.dumps(checked)
    assert json.loads(npudbg("replay", "t.db", "--json").stdout)["identical"]


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja"][: 2 if shutil.which("ninja") else 1])
def test_the_older_cmake_route_builds_launches_by_name_and_from_a_file(toolkit, tmp_path, generator):
    for name, text in {"kernel.cpp": KERNEL, "main.cpp": MAIN, "CMakeLists.txt": OLDER}.items():
        (tmp_path / name).write_text(text)
    script = (
        f"cmake -G '{generator}' -B build -DCMAKE_INSTALL_PREFIX=out && cmake --build build && cmake --install build"
    )
    done = in_toolkit(toolkit, script, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "value 5021, 107000" in assert_clean("build/main", "out/fatbin/loaded/loaded.o")


def test_cmake_has_the_language(toolkit, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CURRENT)
    kernel = '__global__ __vector__ void hello() { printf("block %ld\\n", GetBlockIdx()); }'
    main = "int main() { Host host; hello<<<2, 0, host.stream>>>(); return aclrtSynchronizeStream(host.stream); }"
    (tmp_path / "demo.asc").write_text("\n".join([HOST, kernel, main]))
    done = in_toolkit(toolkit, "cmake -B build && cmake --build build && build/demo", tmp_path)
    assert done.stdout.endswith("block 0\nblock 1\n"), done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__global__ __aicore__ void k(int n) {}\nvoid f() { k<<<1,\n0, 0>>>(1);\nwrong; }", "bad.asc:4:"),
        ('#include "lib/matmul_intf.h"', "does not simulate the Matmul class"),
        ('#include "register/op_def_registry.h"', "does not simulate operator projects"),
    ],
)
def test_errors_name_the_users_line_or_what_is_refused(toolkit, tmp_path, text, words):
    (tmp_path / "bad.asc").write_text(text)
    done = in_toolkit(toolkit, "bisheng -c bad.asc", tmp_path)
    assert done.returncode == 1
    assert words in done.stderr
