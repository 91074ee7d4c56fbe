"""One thread fills a buffer and waits for that, and another then reads it. Only the way of telling it differs."""

import _thread
import asyncio
import contextlib
import logging
import logging.handlers
import multiprocessing
import os
import queue
import socket
import threading
import time

import numpy as np
import pytest
from support import ok, sql


class Job:
    def __init__(self, card):
        self.card = card
        self.context = ok(card.rt.get_context())
        self.streams = card.stream(), card.stream()
        ones = np.ones(1024, np.float32)
        self.pointers = [card.upload(ones) for _ in range(3)]
        self.a, self.b, self.c = (card.describe(pointer, ones) for pointer in self.pointers)

    def add(self, source, target, stream):
        ok(self.card.rt.set_context(self.context))
        ok(self.card.execute("Add", [source, source], [target], stream))
        ok(self.card.rt.synchronize_stream(stream))

    def produce(self):
        self.add(self.a, self.b, self.streams[0])

    def consume(self):
        self.add(self.b, self.c, self.streams[1])

    def hand_over(self, send, receive, consume=None):
        producer = threading.Thread(target=lambda: (self.produce(), send()))
        producer.start()
        receive()
        (consume or self.consume)()
        producer.join()

    def findings(self):
        return sql(self.card.finish(), "SELECT kind, severity, message FROM findings WHERE kind != 'leak'")


@pytest.fixture
def job(card):
    return Job(card)


def through_a_pipe(stack):
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    stack.callback(os.close, writer)
    return lambda: os.write(writer, b"x"), lambda: os.read(reader, 1)


def through_a_socket_pair(stack):
    one, other = map(stack.enter_context, socket.socketpair())
    return lambda: one.sendall(b"x"), lambda: other.recv(1)


def through_tcp(stack):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    client = stack.enter_context(socket.create_connection(server.getsockname()))
    served = stack.enter_context(server.accept()[0])
    return lambda: client.send(b"x\n"), stack.enter_context(served.makefile("rb")).readline


def through_a_process_queue(stack):
    channel = multiprocessing.Queue()
    stack.callback(channel.join_thread)
    stack.callback(channel.close)
    return lambda: channel.put(1), channel.get


def through_a_process_pipe(stack):
    one, other = map(stack.enter_context, multiprocessing.Pipe())
    return lambda: one.send(1), other.recv


def through_a_process_event(stack):
    event = multiprocessing.Event()
    return event.set, event.wait


def through_a_low_level_lock(stack):
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock.release, lock.acquire


@pytest.mark.parametrize("channel", [value for name, value in globals().items() if name.startswith("through_")])
def test_a_channel_orders_its_two_threads(job, channel):
    with contextlib.ExitStack() as stack:
        job.hand_over(*channel(stack))
    assert job.findings() == []


def test_a_low_level_thread_knows_what_its_starter_knew_and_hands_back_through_a_lock(job):
    done = _thread.allocate_lock()
    done.acquire()
    job.consume()
    _thread.start_new_thread(lambda: (job.produce(), done.release()), ())
    done.acquire()
    job.consume()
    assert job.findings() == []


def test_asyncio_orders_threads(job):
    async def main():
        loop = asyncio.get_running_loop()
        filled = loop.create_future()

        async def consume():
            job.consume()

        def produce():
            job.produce()
            asyncio.run_coroutine_threadsafe(consume(), loop).result()
            job.produce()
            loop.call_soon_threadsafe(filled.set_result, None)

        threading.Thread(target=produce).start()
        await filled
        job.consume()
        await asyncio.to_thread(job.produce)
        job.consume()

    asyncio.run(main())
    assert job.findings() == []


def test_another_pipe_than_the_one_written_to_orders_nothing(job):
    with contextlib.ExitStack() as stack:
        send, _ = through_a_pipe(stack)
        fill, receive = through_a_pipe(stack)
        fill()
        job.hand_over(send, lambda: (time.sleep(0.01), receive()))
    assert [row[:2] for row in job.findings()] == [("stream-race", "error")]


@pytest.mark.parametrize(("frees", "kind"), [(False, "stream-race"), (True, "use-after-free")])
def test_a_handover_that_cannot_be_seen_gives_a_warning_that_says_so(job, frees, kind):
    ready = []

    def poll():
        while not ready:
            time.sleep(0.001)

    free = (lambda: ok(job.card.rt.free(job.pointers[1]))) if frees else None
    job.hand_over(lambda: ready.append(1), poll, free)
    ((found, severity, message),) = job.findings()
    assert (found, severity) == (kind, "warning")
    assert "cannot see how the two threads are ordered" in message


def test_threads_that_really_overlap_are_an_error(job):
    threads = [threading.Thread(target=body) for body in (job.produce, job.consume)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [row[:2] for row in job.findings()] == [("stream-race", "error")]


def with_a_handler():
    logger = logging.Logger("job")
    logger.addHandler(logging.StreamHandler())
    return lambda: logger.info("step")


def with_a_queue_handler():
    logger = logging.Logger("job")
    logger.addHandler(logging.handlers.QueueHandler(queue.Queue()))
    return lambda: logger.info("step")


def with_a_print_lock():
    lock = threading.RLock()

    def say():
        with lock:
            print(f"step at {time.time():.0f}", flush=True)

    return say


def with_an_explicit_print_lock():
    lock = threading.Lock()

    def say():
        lock.acquire()
        try:
            print("step")
        finally:
            lock.release()

    return say


@pytest.mark.parametrize("make", [value for name, value in globals().items() if name.startswith("with_a")])
def test_a_lock_around_output_hides_no_race(job, make):
    say = make()
    job.hand_over(say, lambda: (time.sleep(0.01), say()))
    assert [row[:2] for row in job.findings()] == [("stream-race", "error")]


def test_a_lock_that_also_guards_data_orders_threads(job):
    lock = threading.Lock()
    shared = []

    def say():
        with lock:
            shared.append(1)
            print("step")

    job.hand_over(say, lambda: (time.sleep(0.01), say()))
    assert job.findings() == []
