#!/bin/sh
# Builds copy_rows.so in the current folder. Source the toolkit's set_env.sh first.
set -e
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
c++ -std=c++20 -g1 -shared -fPIC "$(dirname "$0")/copy_rows.cpp" -o copy_rows.so \
    -isystem "$torch/include" -L"$torch/lib" -lc10 -ltorch_cpu \
    -I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" -lascendcl
