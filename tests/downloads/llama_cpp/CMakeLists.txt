# Builds two of llama.cpp's programs and its Ascend backend, from unmodified sources in LLAMA_SOURCE.
# llama.cpp's own targets for them also link a large library that neither program uses.
cmake_minimum_required(VERSION 3.18)
project(llama_client C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_BUILD_TYPE None)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(GGML_CANN ON)
set(GGML_CCACHE OFF)
set(GGML_LLAMAFILE OFF)
set(BUILD_SHARED_LIBS ON)
set(SOC_TYPE Ascend910B3)
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

# Only the code that goes through every element is optimised, which keeps the build short.
target_compile_options(ggml-base PRIVATE -O1)
target_compile_options(ggml-cpu PRIVATE -O1)
target_compile_options(ggml-cann PRIVATE -g)

add_executable(test-backend-ops ${LLAMA_SOURCE}/tests/test-backend-ops.cpp)
target_compile_options(test-backend-ops PRIVATE -O1)
target_link_libraries(test-backend-ops PRIVATE ggml pthread)
add_executable(llama-simple ${LLAMA_SOURCE}/examples/simple/simple.cpp)
target_link_libraries(llama-simple PRIVATE llama)
