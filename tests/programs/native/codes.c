/* Arguments of every kind cross both ways, and bad ones get the real runtime's codes. This is plain C. */
#include <acl/acl_op_compiler.h>
#include <acl/acl_prof.h>
#include <mstx/ms_tools_ext.h>
#include <runtime/rt.h>
#include <securec.h>

#include "expect.h"

static void facts(void) {
    uint32_t count, cores;
    int32_t least, greatest, number;
    int64_t value;
    size_t free_bytes, total_bytes, listed;
    char version[ACL_PKG_VERSION_MAX_SIZE];
    const aclCannAttr *attributes;
    aclrtRunMode mode;
    aclrtUtilizationInfo use;
    aclrtErrorInfo error;
    OK(strcmp(aclrtGetSocName(), "Ascend910B3"));
    OK(aclrtGetDeviceCount(&count));
    EXPECT(count, 1);
    OK(aclrtGetRunMode(&mode));
    EXPECT(mode, ACL_HOST);
    OK(aclrtGetDeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM, &value));
    EXPECT(value, 40);
    OK(aclrtDeviceGetStreamPriorityRange(&least, &greatest));
    EXPECT(least - greatest, 7);
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &total_bytes));
    EXPECT(total_bytes, 64ULL << 30);
    OK(aclrtGetDeviceUtilizationRate(0, &use));
    EXPECT(use.memoryUtilization, -1);
    OK(aclrtGetErrorVerbose(0, &error));
    EXPECT(error.errorType, ACL_RT_NO_ERROR);
    OK(aclsysGetVersionStr("runtime", version));
    OK(strcmp(version, "9.1.0"));
    OK(aclGetCannAttributeList(&attributes, &listed));
    OK(aclGetCannAttribute(attributes[1], &number));
    EXPECT(number, 1);
    OK(aclrtCheckArchCompatibility("Ascend910B1", &number));
    EXPECT(number, 1);
    OK(aclrtCheckArchCompatibility("Ascend310P3", &number));
    EXPECT(number, 0);
    OK(aclrtSetDeviceResLimit(0, ACL_RT_DEV_RES_CUBE_CORE, 8));
    OK(aclrtGetResInCurrentThread(ACL_RT_DEV_RES_CUBE_CORE, &cores));
    EXPECT(cores, 8);
    OK(aclrtResetDeviceResLimit(0));
    OK(aclrtGetDeviceResLimit(0, ACL_RT_DEV_RES_CUBE_CORE, &cores));
    EXPECT(cores, 20);
    EXPECT(aclFloatToFloat16(-2.5f), 0xC100);
    TRUE(aclFloat16ToFloat(0xC100) == -2.5f);
    EXPECT(aclDataTypeSize(ACL_INT64), 8);
}

static void refusals(void) {
    void *pointer = NULL;
    aclrtStream stream;
    aclrtEvent event;
    float ms;
    char small[4];
    EXPECT(aclrtMalloc(NULL, 8, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_INVALID_PARAM);
    TRUE(strstr(aclGetRecentErrMsg(), "devPtr is a null pointer"));
    TRUE(aclGetRecentErrMsg() == NULL);
    EXPECT(aclrtGetLastError(ACL_RT_THREAD_LEVEL), ACL_ERROR_INVALID_PARAM);
    OK(aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL));
    EXPECT(aclrtMalloc(&pointer, 0, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_INVALID_PARAM);
    TRUE(pointer == NULL);
    EXPECT(aclInit(NULL), ACL_ERROR_REPEAT_INITIALIZE);
    EXPECT(aclrtSetDevice(-1), ACL_ERROR_RT_INVALID_DEVICEID);
    EXPECT(aclrtMemcpy(small, 4, small + 1, 5, ACL_MEMCPY_HOST_TO_HOST), ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtCreateStream(&stream));
    OK(aclrtCreateEvent(&event));
    EXPECT(aclrtStreamWaitEvent(stream, event), ACL_ERROR_RT_PARAM_INVALID);
    EXPECT(aclrtEventElapsedTime(&ms, event, event), ACL_ERROR_RT_INTERNAL_ERROR);
    OK(aclrtDestroyEvent(event));
    OK(aclrtDestroyStream(stream));
    EXPECT(aclrtSynchronizeStream(stream), ACL_ERROR_RT_INVALID_HANDLE);
    TRUE(aclCreateTensorDesc(ACL_FLOAT, 2, NULL, ACL_FORMAT_ND) == NULL);
    TRUE(aclCreateTensorDesc(ACL_FLOAT, -1, (int64_t[]){1}, ACL_FORMAT_ND) == NULL);
    EXPECT(aclGetTensorDescType(NULL), ACL_DT_UNDEFINED);
    EXPECT(aclmdlLoadFromFile(NULL, &(uint32_t){0}), ACL_ERROR_INVALID_PARAM);
    EXPECT(rtMalloc(NULL, 8, RT_MEMORY_HBM, 0), ACL_ERROR_RT_PARAM_INVALID);
    EXPECT(aclrtSetGroup(0), ACL_ERROR_API_NOT_SUPPORT);
    TRUE(strstr(aclGetRecentErrMsg(), "aclrtSetGroup is not simulated"));
}

static void streams(void) {
    aclrtStream stream;
    aclrtEvent start, end;
    aclrtStreamAttrValue tag = {0}, found;
    aclrtStreamConfigHandle *config = aclrtCreateStreamConfigHandle();
    uint32_t priority = 5, flags;
    float ms;
    void *buffer;
    OK(aclrtSetStreamConfigOpt(config, ACL_RT_STREAM_PRIORITY, &priority, sizeof priority));
    OK(aclrtCreateStreamV2(&stream, config));
    OK(aclrtDestroyStreamConfigHandle(config));
    OK(aclrtStreamGetPriority(stream, &priority));
    EXPECT(priority, 5);
    OK(aclrtStreamGetFlags(stream, &flags));
    EXPECT(flags, 0);
    tag.userCustomTag = 77;
    OK(aclrtSetStreamAttribute(stream, ACL_STREAM_ATTR_USER_CUSTOM_TAG, &tag));
    OK(aclrtGetStreamAttribute(stream, ACL_STREAM_ATTR_USER_CUSTOM_TAG, &found));
    EXPECT(found.userCustomTag, 77);
    OK(aclrtMalloc(&buffer, 1 << 20, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtCreateEvent(&start));
    OK(aclrtCreateEvent(&end));
    OK(aclrtRecordEvent(start, stream));
    OK(aclrtMemsetAsync(buffer, 1 << 20, 1, 1 << 20, stream));
    OK(aclrtRecordEvent(end, stream));
    OK(aclrtGetThreadLastTaskId(&flags));
    EXPECT(flags, 2);
    OK(aclrtSynchronizeEvent(end));
    OK(aclrtEventElapsedTime(&ms, start, end));
    TRUE(ms > 0 && ms < 1);
    OK(aclrtDestroyEvent(start));
    OK(aclrtDestroyEvent(end));
    OK(aclrtFreeWithDevSync(buffer));
    OK(aclrtDestroyStreamForce(stream));
}

/* Sums the rows of a matrix with a single operator, which takes a list as an attribute. */
static void single_operator(void) {
    float given[2][3] = {{1, 2, 3}, {4, 5, 6}}, sums[2];
    int64_t in_dims[] = {2, 3}, out_dims[] = {2}, axes[] = {1}, size, ranges[1][2] = {{1, 8}}, range[2];
    void *in, *out;
    aclTensorDesc *in_desc = aclCreateTensorDesc(ACL_FLOAT, 2, in_dims, ACL_FORMAT_ND);
    aclTensorDesc *out_desc = aclCreateTensorDesc(ACL_FLOAT, 1, out_dims, ACL_FORMAT_ND);
    aclopAttr *attr = aclopCreateAttr();
    aclDataBuffer *in_buffer, *out_buffer;
    EXPECT(aclGetTensorDescSize(in_desc), sizeof given);
    OK(aclGetTensorDescDimV2(in_desc, 1, &size));
    EXPECT(size, 3);
    aclSetTensorDescName(in_desc, "矩阵");
    OK(strcmp(aclGetTensorDescName(in_desc), "矩阵"));
    OK(aclSetTensorShapeRange(out_desc, 1, ranges));
    OK(aclGetTensorDescDimRange(out_desc, 0, 2, range));
    EXPECT(range[1], 8);
    OK(aclopSetAttrListInt(attr, "axes", 1, axes));
    OK(aclopSetAttrBool(attr, "keep_dims", 0));
    OK(aclrtMalloc(&in, sizeof given, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMalloc(&out, sizeof sums, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMemcpy(in, sizeof given, given, sizeof given, ACL_MEMCPY_HOST_TO_DEVICE));
    in_buffer = aclCreateDataBuffer(in, sizeof given);
    out_buffer = aclCreateDataBuffer(out, sizeof sums);
    for (int repeat = 0; repeat < 3; repeat++)
        OK(aclopExecuteV2("ReduceSumD", 1, &in_desc, &in_buffer, 1, &out_desc, &out_buffer, attr, NULL));
    OK(aclopCompileAndExecuteV2("ReduceSumD", 1, &in_desc, &in_buffer, 1, &out_desc, &out_buffer, attr, ACL_ENGINE_SYS,
                                ACL_COMPILE_SYS, NULL, NULL));
    EXPECT(aclopExecuteV2("Nothing", 1, &in_desc, &in_buffer, 1, &out_desc, &out_buffer, NULL, NULL), ACL_ERROR_OP_NOT_FOUND);
    OK(aclrtSynchronizeStream(NULL));
    OK(aclrtMemcpy(sums, sizeof sums, out, sizeof sums, ACL_MEMCPY_DEVICE_TO_HOST));
    EXPECT(sums[0], 6);
    EXPECT(sums[1], 15);
    aclopDestroyAttr(attr);
    aclDestroyTensorDesc(in_desc);
    OK(aclDestroyDataBuffer(in_buffer));
    OK(aclrtFree(in));
    OK(aclrtFree(out));
}

static uint32_t failed_task = 99, failure;

static void note_exception(aclrtExceptionInfo *info) {
    failed_task = aclrtGetTaskIdFromExceptionInfo(info);
    failure = aclrtGetErrorCodeFromExceptionInfo(info);
}

/* A memset of freed memory is a device fault. */
static void exception(void) {
    void *buffer;
    aclrtStream stream;
    OK(aclrtSetExceptionInfoCallback(note_exception));
    OK(aclrtCreateStream(&stream));
    OK(aclrtMalloc(&buffer, 8 << 20, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtFree(buffer));
    OK(aclrtMemsetAsync(buffer, 8 << 20, 0, 8 << 20, stream));
    EXPECT(aclrtSynchronizeStream(stream), ACL_ERROR_RT_SYS_DMA);
    EXPECT(failed_task, 0);
    EXPECT(failure, ACL_ERROR_RT_SYS_DMA);
    OK(aclrtSetExceptionInfoCallback(NULL));
    OK(aclrtDestroyStream(stream));
}

static void lower_layer(void) {
    void *buffer;
    rtStream_t stream;
    char name[32], bytes[8];
    OK(rtGetSocVersion(name, sizeof name));
    OK(strcmp(name, aclrtGetSocName()));
    OK(rtStreamCreate(&stream, 0));
    OK(rtMalloc(&buffer, 8, RT_MEMORY_HBM, 0));
    OK(rtMemsetAsync(buffer, 8, 'x', 8, stream));
    OK(rtStreamSynchronize(stream));
    OK(rtMemcpy(bytes, 8, buffer, 8, RT_MEMCPY_DEFAULT));
    EXPECT(bytes[7], 'x');
    EXPECT(rtMemcpy(bytes, 8, buffer, 8, (rtMemcpyKind_t)4), ACL_ERROR_RT_PARAM_INVALID);
    EXPECT(rtDevBinaryUnRegister(NULL), ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    OK(rtFree(buffer));
    OK(rtStreamDestroy(stream));
}

static void marks(void) {
    char text[16];
    uint32_t device = 0;
    aclprofConfig *config;
    void *stamp = aclprofCreateStamp();
    mstxDomainHandle_t domain = mstxDomainCreateA("model");
    OK(aclprofInit("out", 3));
    config = aclprofCreateConfig(&device, 1, ACL_AICORE_NONE, NULL, ACL_PROF_ACL_API);
    OK(aclprofStart(config));
    EXPECT(sprintf_s(text, sizeof text, "step %d", 1), 6);
    EXPECT(strcat_s(text, sizeof text, " is far too long"), ERANGE);
    OK(aclprofSetStampTraceMessage(stamp, text, 6));
    OK(aclprofPush(stamp));
    mstxDomainRangeEnd(domain, mstxDomainRangeStartA(domain, "forward", NULL));
    ACL_APP_LOG(ACL_WARNING, "%d left", 3);
    OK(aclprofPop());
    OK(aclprofStop(config));
    OK(aclprofFinalize());
}

int main(void) {
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    facts();
    refusals();
    streams();
    single_operator();
    exception();
    lower_layer();
    marks();
    OK(aclrtResetDeviceForce(0));
    OK(aclFinalize());
    puts("done");
    return 0;
}
