"""The calls that programs can be built with, and that fail by name: npudbg does not simulate them."""

from npudbg.frontends.native.declarations import Header
from npudbg.frontends.native.headers import BASE, MDL, OP, PROF, RT

RT.enum("aclrtBinaryLoadOptionType", "ACL_RT_BINARY_LOAD_OPT_", "LAZY_LOAD=1 MAGIC LAZY_MAGIC=2 CPU_KERNEL_MODE")
RT.macros("ACL_RT_BINARY_MAGIC_", "ELF_AICORE=0x43554245U ELF_VECTOR_CORE=0x41415246U ELF_CUBE_CORE=0x41494343U")
RT.union("aclrtBinaryLoadOptionValue", "uint32_t isLazyLoad; uint32_t magic; int32_t cpuKernelMode; uint32_t rsv[4]")
RT.struct("aclrtBinaryLoadOption", "aclrtBinaryLoadOptionType type; aclrtBinaryLoadOptionValue value")
RT.struct("aclrtBinaryLoadOptions", "aclrtBinaryLoadOption *options; size_t numOpt")
RT.enum("aclrtEngineType", "ACL_RT_ENGINE_TYPE_", "AIC AIV")
RT.enum(
    "aclrtLaunchKernelAttrId",
    "ACL_RT_LAUNCH_KERNEL_ATTR_",
    "SCHEM_MODE=1 LOCAL_MEMORY_SIZE ENGINE_TYPE BLOCKDIM_OFFSET BLOCK_TASK_PREFETCH DATA_DUMP TIMEOUT",
)
RT.union(
    "aclrtLaunchKernelAttrValue",
    "uint8_t schemMode; uint32_t localMemorySize; aclrtEngineType engineType; uint32_t blockDimOffset; "
    "uint8_t isBlockTaskPrefetch; uint8_t isDataDump; uint16_t timeout; uint32_t rsv[4]",
)
RT.struct("aclrtLaunchKernelAttr", "aclrtLaunchKernelAttrId id; aclrtLaunchKernelAttrValue value")
RT.struct("aclrtLaunchKernelCfg", "aclrtLaunchKernelAttr *attrs; size_t numAttrs")
RT.opaque("aclrtRandomNumTaskInfo")
RT.unsimulated("""
aclrtBinaryLoadFromFile(const char *binPath, aclrtBinaryLoadOptions *options, aclrtBinHandle *binHandle);
aclrtBinaryLoadFromData(const void *data, size_t length, const aclrtBinaryLoadOptions *options,
    aclrtBinHandle *binHandle);
aclrtBinaryGetFunction(const aclrtBinHandle binHandle, const char *kernelName, aclrtFuncHandle *funcHandle);
aclrtBinaryGetFunctionByEntry(aclrtBinHandle binHandle, uint64_t funcEntry, aclrtFuncHandle *funcHandle);
aclrtBinaryUnLoad(aclrtBinHandle binHandle);
aclrtGetFunctionName(aclrtFuncHandle funcHandle, uint32_t maxLen, char *name);
aclrtGetFunctionAddr(aclrtFuncHandle funcHandle, void **aicAddr, void **aivAddr);
aclrtKernelArgsInit(aclrtFuncHandle funcHandle, aclrtArgsHandle *argsHandle);
aclrtKernelArgsAppend(aclrtArgsHandle argsHandle, void *param, size_t paramSize, aclrtParamHandle *paramHandle);
aclrtKernelArgsAppendPlaceHolder(aclrtArgsHandle argsHandle, aclrtParamHandle *paramHandle);
aclrtKernelArgsGetPlaceHolderBuffer(aclrtArgsHandle argsHandle, aclrtParamHandle paramHandle, size_t dataSize,
    void **bufferAddr);
aclrtKernelArgsParaUpdate(aclrtArgsHandle argsHandle, aclrtParamHandle paramHandle, void *param, size_t paramSize);
aclrtKernelArgsFinalize(aclrtArgsHandle argsHandle);
aclrtLaunchKernel(aclrtFuncHandle funcHandle, uint32_t blockDim, const void *argsData, size_t argsSize,
    aclrtStream stream);
aclrtLaunchKernelWithConfig(aclrtFuncHandle funcHandle, uint32_t blockDim, aclrtStream stream,
    aclrtLaunchKernelCfg *cfg, aclrtArgsHandle argsHandle, void *reserve);
aclrtGetArgsFromExceptionInfo(const aclrtExceptionInfo *info, void **devArgsPtr, uint32_t *devArgsLen);
aclrtGetFuncHandleFromExceptionInfo(const aclrtExceptionInfo *info, aclrtFuncHandle *func);
aclrtRandomNumAsync(const aclrtRandomNumTaskInfo *taskInfo, const aclrtStream stream, void *reserve);
aclrtDeviceTaskAbort(int32_t deviceId, uint32_t timeout);
aclrtRepairError(int32_t deviceId, const aclrtErrorInfo *errorInfo);
aclrtGetMemUceInfo(int32_t deviceId, aclrtMemUceInfo *memUceInfoArray, size_t arraySize, size_t *retSize);
aclrtMemUceRepair(int32_t deviceId, aclrtMemUceInfo *memUceInfoArray, size_t arraySize);
aclrtSetTsDevice(aclrtTsId tsId);
aclrtSetGroup(int32_t groupId);
aclrtGetGroupCount(uint32_t *count);
aclrtNotifyBatchReset(aclrtNotify *notifies, size_t num);
aclrtCntNotifyCreate(aclrtCntNotify *cntNotify, uint64_t flag);
aclrtCntNotifyDestroy(aclrtCntNotify cntNotify);
aclrtSnapShotProcessLock();
aclrtSnapShotProcessUnlock();
aclrtSnapShotProcessBackup();
aclrtSnapShotProcessRestore();
aclmdlRIAbort(aclmdlRI modelRI);
aclmdlRIDebugPrint(aclmdlRI modelRI);
aclmdlRICaptureToModelRIBegin(aclrtStream stream, aclmdlRI modelRI, aclmdlRICaptureMode mode);
""")
OP.unsimulated("""
aclopSetMaxOpQueueNum(uint64_t maxOpNum);
aclopUnregisterCompileFunc(const char *opType);
aclopSetKernelArgs(aclopKernelDesc *kernelDesc, const char *kernelId, uint32_t blockDim, const void *args,
    uint32_t argSize);
aclopSetKernelWorkspaceSizes(aclopKernelDesc *kernelDesc, int numWorkspaces, size_t *workspaceSizes);
aclopUpdateParams(const char *opType, int numInputs, const aclTensorDesc *const inputDesc[], int numOutputs,
    const aclTensorDesc *const outputDesc[], const aclopAttr *attr);
aclTransTensorDescFormat(const aclTensorDesc *srcDesc, aclFormat dstFormat, aclTensorDesc **dstDesc);
""")
MDL.enum(
    "aclmdlConfigAttr",
    "ACL_MDL_",
    """PRIORITY_INT32 LOAD_TYPE_SIZET PATH_PTR MEM_ADDR_PTR MEM_SIZET WEIGHT_ADDR_PTR WEIGHT_SIZET WORKSPACE_ADDR_PTR
    WORKSPACE_SIZET""",
)
MDL.macros("ACL_MDL_LOAD_FROM_", "FILE=1 FILE_WITH_MEM=2 MEM=3 MEM_WITH_MEM=4")
MDL.unsimulated("""
aclmdlConfigHandle *aclmdlCreateConfigHandle();
aclmdlSetConfigOpt(aclmdlConfigHandle *handle, aclmdlConfigAttr attr, const void *attrValue, size_t valueSize);
aclmdlLoadWithConfig(const aclmdlConfigHandle *handle, uint32_t *modelId);
aclmdlDestroyConfigHandle(aclmdlConfigHandle *handle);
aclmdlExecuteV2(uint32_t modelId, const aclmdlDataset *input, aclmdlDataset *output, aclrtStream stream,
    const aclmdlExecConfigHandle *handle);
aclmdlLoadFromFileWithQ(const char *modelPath, uint32_t *modelId, const uint32_t *inputQ, size_t inputQNum,
    const uint32_t *outputQ, size_t outputQNum);
aclmdlBundleLoadFromFile(const char *modelPath, uint32_t *bundleId);
aclmdlBundleGetModelNum(uint32_t bundleId, size_t *modelNum);
aclmdlBundleGetModelId(uint32_t bundleId, size_t index, uint32_t *modelId);
aclmdlBundleUnload(uint32_t bundleId);
const char *aclmdlGetOpAttr(aclmdlDesc *desc, const char *opName, const char *attr);
""")
PROF.unsimulated("""
aclprofSubscribeConfig *aclprofCreateSubscribeConfig(int8_t timeInfoSwitch, aclprofAicoreMetrics metrics, void *fd);
aclprofDestroySubscribeConfig(const aclprofSubscribeConfig *config);
aclprofModelSubscribe(uint32_t modelId, const aclprofSubscribeConfig *config);
aclprofModelUnSubscribe(uint32_t modelId);
aclprofGetOpDescSize(size_t *opDescSize);
aclprofGetOpNum(const void *opInfo, size_t opInfoLen, uint32_t *opNumber);
aclprofGetOpTypeLen(const void *opInfo, size_t opInfoLen, uint32_t index, size_t *opTypeLen);
aclprofGetOpType(const void *opInfo, size_t opInfoLen, uint32_t index, char *opType, size_t opTypeLen);
aclprofGetOpNameLen(const void *opInfo, size_t opInfoLen, uint32_t index, size_t *opNameLen);
aclprofGetOpName(const void *opInfo, size_t opInfoLen, uint32_t index, char *opName, size_t opNameLen);
uint64_t aclprofGetOpStart(const void *opInfo, size_t opInfoLen, uint32_t index);
uint64_t aclprofGetOpEnd(const void *opInfo, size_t opInfoLen, uint32_t index);
uint64_t aclprofGetOpDuration(const void *opInfo, size_t opInfoLen, uint32_t index);
size_t aclprofGetModelId(const void *opInfo, size_t opInfoLen, uint32_t index);
""")
Header("profiling/aprof_pub.h", includes=PROF.path)

CHANNELS = Header("acl/acl_tdt.h", "acl_tdt_channel", "acl/acl.h")
CHANNELS.enum("acltdtTensorType", "ACL_TENSOR_DATA_", "UNDEFINED=-1 TENSOR END_OF_SEQUENCE ABNORMAL SLICE_TENSOR")
CHANNELS.opaque("acltdtDataItem acltdtDataset acltdtChannelHandle")
CHANNELS.unsimulated("""
acltdtDataItem *acltdtCreateDataItem(acltdtTensorType tdtType, const int64_t *dims, size_t dimNum,
    aclDataType dataType, void *data, size_t size);
acltdtDestroyDataItem(acltdtDataItem *item);
acltdtTensorType acltdtGetTensorTypeFromItem(const acltdtDataItem *item);
aclDataType acltdtGetDataTypeFromItem(const acltdtDataItem *item);
void *acltdtGetDataAddrFromItem(const acltdtDataItem *item);
size_t acltdtGetDataSizeFromItem(const acltdtDataItem *item);
size_t acltdtGetDimNumFromItem(const acltdtDataItem *item);
acltdtGetDimsFromItem(const acltdtDataItem *item, int64_t *dims, size_t dimNum);
acltdtDataset *acltdtCreateDataset();
acltdtDestroyDataset(acltdtDataset *dataset);
acltdtAddDataItem(acltdtDataset *dataset, acltdtDataItem *item);
acltdtDataItem *acltdtGetDataItem(const acltdtDataset *dataset, size_t index);
size_t acltdtGetDatasetSize(const acltdtDataset *dataset);
acltdtChannelHandle *acltdtCreateChannel(uint32_t deviceId, const char *name);
acltdtChannelHandle *acltdtCreateChannelWithCapacity(uint32_t deviceId, const char *name, size_t capacity);
acltdtStopChannel(acltdtChannelHandle *handle);
acltdtCleanChannel(acltdtChannelHandle *handle);
acltdtDestroyChannel(acltdtChannelHandle *handle);
acltdtQueryChannelSize(const acltdtChannelHandle *handle, size_t *size);
acltdtSendTensor(const acltdtChannelHandle *handle, const acltdtDataset *dataset, int32_t timeout);
acltdtReceiveTensor(const acltdtChannelHandle *handle, acltdtDataset *dataset, int32_t timeout);
""")

QUEUES = Header("acl/acl_tdt_queue.h", "acl_tdt_queue", BASE.path)
QUEUES.alias("acltdtBuf", "void *")
QUEUES.opaque("acltdtQueueAttr")
QUEUES.enum("acltdtQueueAttrType", "ACL_TDT_QUEUE_", "NAME_PTR DEPTH_UINT32")
QUEUES.unsimulated("""
acltdtQueueAttr *acltdtCreateQueueAttr();
acltdtDestroyQueueAttr(const acltdtQueueAttr *attr);
acltdtSetQueueAttr(acltdtQueueAttr *attr, acltdtQueueAttrType type, size_t len, const void *param);
acltdtCreateQueue(const acltdtQueueAttr *attr, uint32_t *qid);
acltdtDestroyQueue(uint32_t qid);
acltdtEnqueue(uint32_t qid, acltdtBuf buf, int32_t timeout);
acltdtDequeue(uint32_t qid, acltdtBuf *buf, int32_t timeout);
acltdtAllocBuf(size_t size, uint32_t type, acltdtBuf *buf);
acltdtFreeBuf(acltdtBuf buf);
acltdtGetBufData(const acltdtBuf buf, void **dataPtr, size_t *size);
""")

ALLOCATORS = Header("acl/acl_rt_allocator.h", "acl_rt", BASE.path)
ALLOCATORS.callback("aclrtAllocatorAllocFunc", "aclrtAllocator allocator, size_t size", "void *")
ALLOCATORS.callback("aclrtAllocatorFreeFunc", "aclrtAllocator allocator, aclrtAllocatorBlock block")
ALLOCATORS.callback("aclrtAllocatorAllocAdviseFunc", "aclrtAllocator allocator, size_t size, void *addr", "void *")
ALLOCATORS.callback("aclrtAllocatorGetAddrFromBlockFunc", "aclrtAllocatorBlock block", "void *")
ALLOCATORS.unsimulated("""
aclrtAllocatorDesc aclrtAllocatorCreateDesc();
aclrtAllocatorDestroyDesc(aclrtAllocatorDesc desc);
aclrtAllocatorSetObjToDesc(aclrtAllocatorDesc desc, aclrtAllocator allocator);
aclrtAllocatorSetAllocFuncToDesc(aclrtAllocatorDesc desc, aclrtAllocatorAllocFunc func);
aclrtAllocatorSetFreeFuncToDesc(aclrtAllocatorDesc desc, aclrtAllocatorFreeFunc func);
aclrtAllocatorSetAllocAdviseFuncToDesc(aclrtAllocatorDesc desc, aclrtAllocatorAllocAdviseFunc func);
aclrtAllocatorSetGetAddrFromBlockFuncToDesc(aclrtAllocatorDesc desc, aclrtAllocatorGetAddrFromBlockFunc func);
aclrtAllocatorRegister(aclrtStream stream, aclrtAllocatorDesc desc);
aclrtAllocatorUnregister(aclrtStream stream);
""")
