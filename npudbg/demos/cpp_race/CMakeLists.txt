cmake_minimum_required(VERSION 3.16)
project(pipeline CXX)
set(CMAKE_BUILD_TYPE Debug)

add_executable(main main.cpp)
target_include_directories(main PRIVATE $ENV{ASCEND_HOME_PATH}/include)
target_link_libraries(main PRIVATE $ENV{ASCEND_HOME_PATH}/lib64/libascendcl.so)
