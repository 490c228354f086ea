"""hotroute/runtime.h through ctypes, with the GPU memory that a C program would bring."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache

import numpy as np
import onnx

import hotroute
from hotroute.runtime.native.library import RUNTIME

INVALID, IO, DAMAGED, UNSUPPORTED, MEMORY, CUDA, FAULT = range(1, 8)
INPUT, OUTPUT, STATE = range(3)


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("sizes", c_int64 * 8))

    @property
    def value(self):
        return tuple(self.sizes[: self.rank])


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("role", c_int), ("type", c_int), ("element_bytes", c_int32), ("decides", c_int32)),
        *(("max_bytes", c_size_t), ("shape", Shape)),
    )

    @property
    def dtype(self):
        return onnx.helper.tensor_dtype_to_np_dtype(self.type)


@cache
def library():
    """One that the process already has, such as a sanitized build, or else the package's."""
    try:
        found = ctypes.CDLL(RUNTIME.path.name)
    except OSError:
        if RUNTIME.is_stale():
            RUNTIME.compile(hotroute.__version__)
        found = ctypes.CDLL(RUNTIME.path)
    found.hotroute_error_message.restype = c_char_p
    return found


@cache
def gpu():
    from hotroute.runtime.cuda.device import CudaDevice

    return CudaDevice()


def call(name, *arguments):
    if status := getattr(library(), f"hotroute_{name}")(*arguments):
        raise Failure(status, library().hotroute_error_message().decode(errors="replace"))


class Engine:
    def __init__(self, plan, device=0):
        self._as_parameter_ = handle = c_void_p()
        if isinstance(plan, bytes):
            call("load_memory", plan, c_size_t(len(plan)), device, byref(handle))
        else:
            call("load_file", bytes(plan), device, byref(handle))
        self.tensors = [Tensor() for _ in range(library().hotroute_tensor_count(self))]
        for number, tensor in enumerate(self.tensors):
            call("describe_tensor", self, number, byref(tensor))
        self.numbers = {tensor.name.decode(errors="replace"): number for number, tensor in enumerate(self.tensors)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library().hotroute_engine_destroy(self)

    def named(self, role):
        return {name: number for name, number in self.numbers.items() if self.tensors[number].role == role}


class Context:
    """`offset` misaligns every input and output."""

    def __init__(self, engine, offset=0):
        self.engine, self._as_parameter_, self.addresses, self._memory = engine, c_void_p(), {}, []
        call("context_create", engine, byref(self._as_parameter_))
        self.stream = gpu().stream()
        for name, number in (engine.named(INPUT) | engine.named(OUTPUT)).items():
            self._memory.append(gpu().allocate(min(engine.tensors[number].max_bytes, 1 << 30) + offset))
            self.bind(name, self._memory[-1].address + offset, self._memory[-1].nbytes - offset)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library().hotroute_context_destroy(self)

    def bind(self, name, address, nbytes):
        call("bind", self, self.engine.numbers[name], c_void_p(address), c_size_t(nbytes))
        self.addresses[name] = address

    def set_shape(self, name, shape):
        call("set_shape", self, self.engine.numbers[name], byref(Shape(len(shape), shape)))

    def empty(self, name):
        call("get_shape", self, number := self.engine.numbers[name], byref(shape := Shape()))
        return np.empty(shape.value, self.engine.tensors[number].dtype)

    def enqueue(self, stream=None):
        call("enqueue", self, c_void_p(self.stream.handle if stream is None else stream))

    def give(self, feed):
        for name, array in feed.items():
            self.set_shape(name, array.shape)
            gpu().upload(self.addresses[name], np.asarray(array, order="C"), self.stream.handle)
        gpu().synchronize(self.stream.handle)

    def fetch(self, outputs):
        call("check", self, 1)
        for name, array in outputs.items():
            gpu().download(array, self.addresses[name], self.stream.handle)
        return outputs

    def run(self, feed):
        self.give(feed)
        outputs = {name: self.empty(name) for name in self.engine.named(OUTPUT)}
        for name, array in outputs.items():
            gpu().fill(self.addresses[name], 0xFF, array.nbytes, self.stream.handle)
        self.enqueue()
        return self.fetch(outputs)

    def state(self):
        arrays = {name: self.empty(name) for name in self.engine.named(STATE)}
        for name, x in arrays.items():
            call("read_state", self, self.engine.numbers[name], c_void_p(x.ctypes.data), c_size_t(x.nbytes))
        return arrays

    def write_state(self, arrays):
        for name, x in arrays.items():
            shape = byref(Shape(x.ndim, x.shape))
            call("write_state", self, self.engine.numbers[name], shape, c_void_p(x.ctypes.data), c_size_t(x.nbytes))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys() and actual
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        assert actual[name].tobytes() == array.tobytes(), name
