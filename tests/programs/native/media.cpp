// Takes a JPEG through DVPP: decoded, cropped in a batch, resized, encoded as video, decoded again, saved as a JPEG.
// Arguments: the file to read, and the file to write.
#define ENABLE_DVPP_INTERFACE
#include <atomic>
#include <fstream>
#include <iterator>
#include <thread>
#include <vector>

#include "acl/ops/acl_dvpp.h"
#include "expect.h"

using Bytes = std::vector<char>;
constexpr uint32_t SIDE = 128;

static void *upload(const Bytes &bytes) {
    void *device = nullptr;
    OK(acldvppMalloc(&device, bytes.size()));
    OK(aclrtMemcpy(device, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
    return device;
}

static Bytes download(void *device, size_t size) {
    Bytes bytes(size);
    OK(aclrtMemcpy(bytes.data(), size, device, size, ACL_MEMCPY_DEVICE_TO_HOST));
    return bytes;
}

static acldvppPicDesc *with_buffer(acldvppPicDesc *picture, uint32_t size) {
    void *data = nullptr;
    OK(acldvppMalloc(&data, size));
    OK(acldvppSetPicDescData(picture, data));
    OK(acldvppSetPicDescSize(picture, size));
    OK(acldvppSetPicDescFormat(picture, PIXEL_FORMAT_YUV_SEMIPLANAR_420));
    return picture;
}

static acldvppPicDesc *square(acldvppPicDesc *picture, uint32_t side) {
    OK(acldvppSetPicDescWidth(picture, side));
    OK(acldvppSetPicDescHeight(picture, side));
    OK(acldvppSetPicDescWidthStride(picture, side));
    OK(acldvppSetPicDescHeightStride(picture, side));
    return with_buffer(picture, side * side * 3 / 2);
}

static void encoded(acldvppPicDesc *, acldvppStreamDesc *output, void *packet) {
    *static_cast<Bytes *>(packet) = download(acldvppGetStreamDescData(output), acldvppGetStreamDescSize(output));
}

static void decoded(acldvppStreamDesc *input, acldvppPicDesc *output, void *) {
    EXPECT(acldvppGetPicDescRetCode(output), 0);
    OK(acldvppFree(acldvppGetStreamDescData(input)));
    OK(acldvppDestroyStreamDesc(input));
}

static Bytes encode_frame(acldvppPicDesc *picture, pthread_t thread) {
    aclvencChannelDesc *channel = aclvencCreateChannelDesc();
    uint32_t kilobits = 20000;
    OK(aclvencSetChannelDescThreadId(channel, thread));
    OK(aclvencSetChannelDescCallback(channel, encoded));
    EXPECT(aclvencGetChannelDescCallback(channel) == encoded, true);
    OK(aclvencSetChannelDescEnType(channel, H264_MAIN_LEVEL));
    OK(aclvencSetChannelDescPicWidth(channel, SIDE));
    OK(aclvencSetChannelDescPicHeight(channel, SIDE));
    OK(aclvencSetChannelDescParam(channel, ACL_VENC_MAX_BITRATE_UINT32, sizeof kilobits, &kilobits));
    EXPECT(aclvencGetChannelDescMaxBitRate(channel), kilobits);
    OK(aclvencCreateChannel(channel));
    aclvencFrameConfig *config = aclvencCreateFrameConfig();
    Bytes packet;
    OK(aclvencSendFrame(channel, picture, nullptr, config, &packet));
    OK(aclvencSetFrameConfigEos(config, 1));
    OK(aclvencSendFrame(channel, nullptr, nullptr, config, nullptr));
    OK(aclvencDestroyChannel(channel));
    return packet;
}

static acldvppPicDesc *decode_frame(const Bytes &packet, pthread_t thread) {
    aclvdecChannelDesc *channel = aclvdecCreateChannelDesc();
    OK(aclvdecSetChannelDescThreadId(channel, thread));
    OK(aclvdecSetChannelDescCallback(channel, decoded));
    OK(aclvdecSetChannelDescEnType(channel, H264_MAIN_LEVEL));
    OK(aclvdecCreateChannel(channel));
    acldvppStreamDesc *input = acldvppCreateStreamDesc();
    OK(acldvppSetStreamDescData(input, upload(packet)));
    OK(acldvppSetStreamDescSize(input, packet.size()));
    acldvppPicDesc *output = with_buffer(acldvppCreatePicDesc(), SIDE * SIDE * 3 / 2);
    OK(aclvdecSendFrame(channel, input, output, nullptr, nullptr));
    OK(aclvdecDestroyChannel(channel));
    return output;
}

int main(int, char **arguments) {
    aclrtContext context;
    aclrtStream stream;
    OK(aclInit(nullptr));
    OK(aclrtSetDevice(0));
    OK(aclrtGetCurrentContext(&context));
    OK(aclrtCreateStream(&stream));
    acldvppChannelDesc *channel = acldvppCreateChannelDesc();
    OK(acldvppCreateChannel(channel));

    std::ifstream source(arguments[1], std::ios::binary);
    Bytes file(std::istreambuf_iterator<char>(source), {});
    uint32_t width, height, size;
    OK(acldvppJpegGetImageInfo(file.data(), file.size(), &width, &height, nullptr));
    OK(acldvppJpegPredictDecSize(file.data(), file.size(), PIXEL_FORMAT_YUV_SEMIPLANAR_420, &size));
    acldvppBatchPicDesc *wholes = acldvppCreateBatchPicDesc(1);
    acldvppPicDesc *whole = with_buffer(acldvppGetPicDesc(wholes, 0), size);
    void *coded = upload(file);
    OK(acldvppJpegDecodeAsync(channel, coded, file.size(), whole, stream));
    OK(aclrtSynchronizeStream(stream));
    EXPECT(acldvppGetPicDescWidth(whole), width);

    acldvppBatchPicDesc *crops = acldvppCreateBatchPicDesc(1);
    acldvppPicDesc *crop = square(acldvppGetPicDesc(crops, 0), 96);
    acldvppRoiConfig *areas[] = {acldvppCreateRoiConfig(0, height - 1, 0, height - 1)};
    uint32_t counts[] = {1};
    OK(acldvppVpcBatchCropAsync(channel, wholes, counts, 1, crops, areas, stream));
    acldvppPicDesc *resized = square(acldvppCreatePicDesc(), SIDE);
    OK(acldvppVpcResizeAsync(channel, crop, resized, acldvppCreateResizeConfig(), stream));
    OK(aclrtSynchronizeStream(stream));

    std::atomic<bool> is_running{true};
    std::thread callbacks([&] {
        OK(aclrtSetCurrentContext(context));
        while (is_running) {
            aclrtProcessReport(100);
        }
    });
    acldvppPicDesc *again = decode_frame(encode_frame(resized, callbacks.native_handle()), callbacks.native_handle());
    is_running = false;
    callbacks.join();

    acldvppJpegeConfig *config = acldvppCreateJpegeConfig();
    void *result = nullptr;
    OK(acldvppJpegPredictEncSize(again, config, &size));
    OK(acldvppMalloc(&result, size));
    OK(acldvppJpegEncodeAsync(channel, again, result, &size, config, stream));
    OK(aclrtSynchronizeStream(stream));
    std::ofstream(arguments[2], std::ios::binary).write(download(result, size).data(), size);

    for (acldvppPicDesc *picture : {whole, crop, resized, again}) {
        OK(acldvppFree(acldvppGetPicDescData(picture)));
    }
    OK(acldvppFree(coded));
    OK(acldvppFree(result));
    OK(acldvppDestroyChannel(channel));
    OK(aclrtDestroyStream(stream));
    OK(aclrtResetDevice(0));
    OK(aclFinalize());
}
