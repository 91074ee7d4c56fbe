"""A support library in the usual style of pyACL programs. Each class gives back what it has in its finaliser."""

import queue

import acl
import numpy as np

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
NV12 = 1
H264_MAIN = 2
TYPES = {0: np.float32, 1: np.float16, 3: np.int32, 9: np.int64}


def check(result):
    """Return the values of a call that gives them with `ret`, or raise."""
    *values, ret = result if isinstance(result, tuple) else (None, result)
    if ret != 0:
        raise RuntimeError(f"ACL error {ret}: {acl.get_recent_err_msg()}")
    return values[0] if len(values) == 1 else values


def align(number, multiple):
    return number + -number % multiple


def download(pointer, size):
    data = bytes(size)
    check(acl.rt.memcpy(acl.util.bytes_to_ptr(data), size, pointer, size, DEVICE_TO_HOST))
    return data


class Device:
    """The runtime, a context and a stream. Whatever uses them keeps a reference, and so is finalised first."""

    def __init__(self):
        check(acl.init())
        check(acl.rt.set_device(0))
        self.context = check(acl.rt.create_context(0))
        self.stream = check(acl.rt.create_stream())

    def __del__(self):
        acl.rt.destroy_stream(self.stream)
        acl.rt.destroy_context(self.context)
        acl.rt.reset_device(0)
        acl.finalize()


class Buffer:
    """Memory that DVPP can use."""

    def __init__(self, device, size):
        self.device = device
        self.size = size
        self.pointer = check(acl.media.dvpp_malloc(size))

    @classmethod
    def holding(cls, device, data):
        buffer = cls(device, len(data))
        check(acl.rt.memcpy(buffer.pointer, buffer.size, acl.util.bytes_to_ptr(data), len(data), HOST_TO_DEVICE))
        return buffer

    def __del__(self):
        acl.media.dvpp_free(self.pointer)


class Picture(Buffer):
    """A picture in NV12, with its descriptor."""

    def __init__(self, device, width, height, size=None):
        strides = align(width, 16), align(height, 2)
        super().__init__(device, size or strides[0] * strides[1] * 3 // 2)
        self.desc = acl.media.dvpp_create_pic_desc()
        acl.media.dvpp_set_pic_desc_data(self.desc, self.pointer)
        acl.media.dvpp_set_pic_desc_size(self.desc, self.size)
        acl.media.dvpp_set_pic_desc_format(self.desc, NV12)
        acl.media.dvpp_set_pic_desc_width(self.desc, width)
        acl.media.dvpp_set_pic_desc_height(self.desc, height)
        acl.media.dvpp_set_pic_desc_width_stride(self.desc, strides[0])
        acl.media.dvpp_set_pic_desc_height_stride(self.desc, strides[1])

    @property
    def width(self):
        return acl.media.dvpp_get_pic_desc_width(self.desc)

    @property
    def height(self):
        return acl.media.dvpp_get_pic_desc_height(self.desc)

    def __del__(self):
        acl.media.dvpp_destroy_pic_desc(self.desc)
        super().__del__()


class Dvpp:
    def __init__(self, device):
        self.device = device
        self.channel = acl.media.dvpp_create_channel_desc()
        check(acl.media.dvpp_create_channel(self.channel))
        self.resize_config = acl.media.dvpp_create_resize_config()

    def _wait(self, ret):
        check(ret)
        check(acl.rt.synchronize_stream(self.device.stream))

    def decode(self, jpeg):
        """Return a JPEG's picture. The decoder writes its size and strides into the descriptor."""
        host = acl.util.bytes_to_ptr(jpeg)
        width, height, _ = check(acl.media.dvpp_jpeg_get_image_info(host, len(jpeg)))
        picture = Picture(
            self.device, width, height, check(acl.media.dvpp_jpeg_predict_dec_size(host, len(jpeg), NV12))
        )
        coded = Buffer.holding(self.device, jpeg)
        stream = self.device.stream
        self._wait(acl.media.dvpp_jpeg_decode_async(self.channel, coded.pointer, coded.size, picture.desc, stream))
        return picture

    def resize(self, picture, width, height):
        result = Picture(self.device, width, height)
        stream = self.device.stream
        self._wait(acl.media.dvpp_vpc_resize_async(self.channel, picture.desc, result.desc, self.resize_config, stream))
        return result

    def letterbox(self, picture, width, height):
        """Return the picture in the top left corner of a grey one, with its shape kept, and the scale."""
        scale = min(width / picture.width, height / picture.height)
        result = Picture(self.device, width, height)
        check(acl.rt.memset(result.pointer, result.size, 128, result.size))
        crop = acl.media.dvpp_create_roi_config(0, picture.width - 1, 0, picture.height - 1)
        right, bottom = (round(side * scale / 2) * 2 - 1 for side in (picture.width, picture.height))
        paste = acl.media.dvpp_create_roi_config(0, right, 0, bottom)
        stream = self.device.stream
        self._wait(
            acl.media.dvpp_vpc_crop_and_paste_async(self.channel, picture.desc, result.desc, crop, paste, stream)
        )
        acl.media.dvpp_destroy_roi_config(crop)
        acl.media.dvpp_destroy_roi_config(paste)
        return result, scale

    def __del__(self):
        acl.media.dvpp_destroy_resize_config(self.resize_config)
        acl.media.dvpp_destroy_channel(self.channel)
        acl.media.dvpp_destroy_channel_desc(self.channel)


class Model:
    """A model whose AIPP takes a picture in NV12."""

    def __init__(self, device, path):
        self.device = device
        self.id = check(acl.mdl.load_from_file(path))
        self.desc = acl.mdl.create_desc()
        check(acl.mdl.get_desc(self.desc, self.id))
        self.height, self.width = check(acl.mdl.get_input_dims(self.desc, 0))["dims"][1:3]
        self.outputs = acl.mdl.create_dataset()
        self.buffers = []
        for index in range(acl.mdl.get_num_outputs(self.desc)):
            size = acl.mdl.get_output_size_by_index(self.desc, index)
            self.buffers.append((check(acl.rt.malloc(size, 0)), size))
            acl.mdl.add_dataset_buffer(self.outputs, acl.create_data_buffer(*self.buffers[-1]))

    def run(self, picture):
        inputs = acl.mdl.create_dataset()
        given = acl.create_data_buffer(picture.pointer, picture.size)
        acl.mdl.add_dataset_buffer(inputs, given)
        check(acl.mdl.execute(self.id, inputs, self.outputs))
        acl.destroy_data_buffer(given)
        acl.mdl.destroy_dataset(inputs)
        results = []
        for index, buffer in enumerate(self.buffers):
            values = np.frombuffer(download(*buffer), TYPES[acl.mdl.get_output_data_type(self.desc, index)])
            results.append(values.reshape(check(acl.mdl.get_output_dims(self.desc, index))["dims"]))
        return results

    def __del__(self):
        for pointer, _ in self.buffers:
            acl.rt.free(pointer)
        acl.mdl.unload(self.id)


class CallbackThread:
    """The thread on which the channels of video run their callbacks."""

    def __init__(self, device):
        self.is_running = True
        self.id = check(acl.util.start_thread(self._serve, [device.context]))

    def _serve(self, arguments):
        check(acl.rt.set_context(arguments[0]))
        while self.is_running:
            acl.rt.process_report(100)

    def stop(self):
        self.is_running = False
        check(acl.util.stop_thread(self.id))


class Decoder:
    """Decodes H.264 into the queue `pictures`."""

    def __init__(self, device, thread, width, height):
        self.device = device
        self.size = width, height
        self.pictures = queue.Queue()
        self.channel = acl.media.vdec_create_channel_desc()
        acl.media.vdec_set_channel_desc_channel_id(self.channel, 0)
        acl.media.vdec_set_channel_desc_thread_id(self.channel, thread.id)
        acl.media.vdec_set_channel_desc_callback(self.channel, self._decoded)
        acl.media.vdec_set_channel_desc_entype(self.channel, H264_MAIN)
        acl.media.vdec_set_channel_desc_out_pic_format(self.channel, NV12)
        check(acl.media.vdec_create_channel(self.channel))

    def _decoded(self, coded_desc, picture_desc, buffers):
        acl.media.dvpp_destroy_stream_desc(coded_desc)
        picture = buffers.pop()
        buffers.clear()
        if acl.media.dvpp_get_pic_desc_ret_code(picture_desc) == 0:
            self.pictures.put(picture)

    def send(self, frame):
        coded = Buffer.holding(self.device, frame)
        picture = Picture(self.device, *self.size)
        desc = acl.media.dvpp_create_stream_desc()
        acl.media.dvpp_set_stream_desc_data(desc, coded.pointer)
        acl.media.dvpp_set_stream_desc_size(desc, coded.size)
        check(acl.media.vdec_send_frame(self.channel, desc, picture.desc, 0, [coded, picture]))

    def close(self):
        """Wait for the last pictures."""
        check(acl.media.vdec_destroy_channel(self.channel))
        acl.media.vdec_destroy_channel_desc(self.channel)


class Encoder:
    """Encodes pictures as H.264 into a file."""

    def __init__(self, thread, width, height, file):
        self.file = file
        self.config = acl.media.venc_create_frame_config()
        self.channel = acl.media.venc_create_channel_desc()
        acl.media.venc_set_channel_desc_thread_id(self.channel, thread.id)
        acl.media.venc_set_channel_desc_callback(self.channel, self._encoded)
        acl.media.venc_set_channel_desc_entype(self.channel, H264_MAIN)
        acl.media.venc_set_channel_desc_pic_format(self.channel, NV12)
        acl.media.venc_set_channel_desc_pic_width(self.channel, width)
        acl.media.venc_set_channel_desc_pic_height(self.channel, height)
        acl.media.venc_set_channel_desc_key_frame_interval(self.channel, 16)
        check(acl.media.venc_create_channel(self.channel))

    def _encoded(self, _, coded_desc, pictures):
        pictures.clear()
        pointer = acl.media.dvpp_get_stream_desc_data(coded_desc)
        self.file.write(download(pointer, acl.media.dvpp_get_stream_desc_size(coded_desc)))

    def send(self, picture):
        check(acl.media.venc_send_frame(self.channel, picture.desc, 0, self.config, [picture]))

    def close(self):
        acl.media.venc_set_frame_config_eos(self.config, 1)
        check(acl.media.venc_send_frame(self.channel, 0, 0, self.config, None))
        check(acl.media.venc_destroy_channel(self.channel))
        acl.media.venc_destroy_channel_desc(self.channel)
        acl.media.venc_destroy_frame_config(self.config)
