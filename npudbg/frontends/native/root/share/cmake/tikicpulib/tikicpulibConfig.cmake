# The targets that builds for the vendor's CPU mode link with. Their users' kernels run on npudbg's simulated device.
get_filename_component(_npudbg_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_npudbg_root "${_npudbg_here}/../../.." ABSOLUTE)
string(TOLOWER "${SOC_VERSION}" _npudbg_soc)
foreach(name IN ITEMS ${SOC_VERSION} ${_npudbg_soc} ascend910B1 Ascend910B1 ascend910b ascend310p ascend910)
    if(NOT TARGET tikicpulib::${name})
        add_library(tikicpulib::${name} INTERFACE IMPORTED GLOBAL)
        set_target_properties(tikicpulib::${name} PROPERTIES
            INTERFACE_INCLUDE_DIRECTORIES "${_npudbg_root}/include"
            INTERFACE_COMPILE_DEFINITIONS "ASCENDC_CPU_DEBUG=1"
            INTERFACE_COMPILE_FEATURES cxx_std_17
            INTERFACE_COMPILE_OPTIONS
                "-g;-fsanitize=thread;-fsanitize-coverage=trace-pc;SHELL:-include ascendc/instrumented.h"
            INTERFACE_LINK_DIRECTORIES "${_npudbg_root}/lib64"
            INTERFACE_LINK_LIBRARIES "${_npudbg_root}/lib64/libascendcl.so")
    endif()
endforeach()
