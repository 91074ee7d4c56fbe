"""Classifies each frame of a raw H.264 stream, and encodes the frames again at the model's size.

Arguments: the model, the stream to read, and the stream to write.
"""

import sys

import av
from support import CallbackThread, Decoder, Device, Dvpp, Encoder, Model

device = Device()
dvpp = Dvpp(device)
model = Model(device, sys.argv[1])
thread = CallbackThread(device)


def handle(frame):
    picture = dvpp.resize(frame, model.width, model.height)
    print(model.run(picture)[0].argmax())
    encoder.send(picture)  # The encoder's callback lets go of it.


def handle_what_is_decoded():
    while not decoder.pictures.empty():
        handle(decoder.pictures.get())


with av.open(sys.argv[2]) as source, open(sys.argv[3], "wb") as target:
    video = source.streams.video[0]
    decoder = Decoder(device, thread, video.width, video.height)
    encoder = Encoder(thread, model.width, model.height, target)
    for packet in source.demux(video):
        if packet.size:
            decoder.send(bytes(packet))
        handle_what_is_decoded()
    decoder.close()
    handle_what_is_decoded()
    encoder.close()
thread.stop()
