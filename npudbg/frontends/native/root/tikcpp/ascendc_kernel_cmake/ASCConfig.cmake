# For builds that put this folder on CMAKE_PREFIX_PATH.
include("${CMAKE_CURRENT_LIST_DIR}/FindASC.cmake")
