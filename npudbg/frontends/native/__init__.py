"""AscendCL, aclnn and HCCL for C and C++ programs: the table of calls, and the toolkit that is generated from it."""
