#!/bin/sh
# Source this file to make builds find npudbg's simulated stand-in for the Ascend toolkit.

ASCEND_HOME_PATH=@ROOT@
export ASCEND_HOME_PATH
export NPUDBG_TOOLKIT="$ASCEND_HOME_PATH"
export ASCEND_INSTALL_PATH="$ASCEND_HOME_PATH"
export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH"
export ASCEND_CUSTOM_PATH="$ASCEND_HOME_PATH"
export ASCEND_AICPU_PATH="$ASCEND_HOME_PATH"
export ASCEND_OPP_PATH="$ASCEND_HOME_PATH/opp"
export INSTALL_DIR="$ASCEND_HOME_PATH"
export DDK_PATH="$ASCEND_HOME_PATH"
export NPU_HOST_LIB="$ASCEND_HOME_PATH/runtime/lib64/stub"
export THIRDPART_PATH="${THIRDPART_PATH:-$ASCEND_HOME_PATH}"
export CPU_ARCH="${CPU_ARCH:-@MACHINE@}"
export SOC_VERSION="${SOC_VERSION:-@CHIP@}"
export ASCENDC_CMAKE_DIR="$ASCEND_HOME_PATH/tikcpp/ascendc_kernel_cmake"

# Puts a folder at the front of a search path, unless it is there already.
npudbg_prepend() {
    eval "case \"\${$1:-}:\" in \"\$2:\"*) ;; *) export $1=\"\$2\${$1:+:\$$1}\" ;; esac"
}
npudbg_prepend PATH "$ASCEND_HOME_PATH/bin"
npudbg_prepend LD_LIBRARY_PATH "$ASCEND_HOME_PATH/lib64"
npudbg_prepend LIBRARY_PATH "$ASCEND_HOME_PATH/lib64"
npudbg_prepend CMAKE_PREFIX_PATH "$ASCEND_HOME_PATH"
npudbg_prepend PYTHONPATH "$ASCEND_HOME_PATH/python/site-packages"
unset -f npudbg_prepend
