#!/bin/sh
# Builds device_add.so in the current folder. Source the toolkit's set_env.sh first.
set -e
flags=$(python -c 'from tensorflow import sysconfig as s; print(*s.get_compile_flags(), *s.get_link_flags())')
# shellcheck disable=SC2086
c++ -g1 -w -DNDEBUG -shared -fPIC "$(dirname "$0")/device_add.cpp" -o device_add.so $flags \
    -I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" -lascendcl
