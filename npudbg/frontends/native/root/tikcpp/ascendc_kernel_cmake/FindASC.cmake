# For builds that put this folder on CMAKE_MODULE_PATH.
get_filename_component(_npudbg_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
include("${_npudbg_here}/../../share/cmake/ASC/ASCConfig.cmake")
set(ASC_FOUND TRUE)
