/* The CUDA driver, found at run time. The ONNX Runtime provider shares this binding. Names and numbers are cuda.h's. */

#ifndef HOTROUTE_DRIVER_H
#define HOTROUTE_DRIVER_H

#include "error.h"

typedef int CUresult; /* 0 is success. */

#define CUDA_CONSTANTS(X)                                       \
    X(CUDA_ERROR_INVALID_VALUE, 1)                              \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                              \
    X(CUDA_ERROR_NOT_FOUND, 500)                                \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                          \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)         \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)         \
    X(CU_EVENT_DISABLE_TIMING, 2)                               \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)       \
    X(CU_GET_PROC_ADDRESS_LEGACY_STREAM, 1)                     \
    X(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)                 \
    X(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)                \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6) \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                             \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                   \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                        \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                   \
    X(CU_STREAM_DEFAULT, 0)                                     \
    X(CU_STREAM_NON_BLOCKING, 1)                                \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                     \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                         \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)

enum {
#define X(name, value) name = value,
    CUDA_CONSTANTS(X)
#undef X
};

typedef struct {
    int id;
    _Alignas(8) int value[16];
} CUlaunchAttribute;

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void *hStream;
    const CUlaunchAttribute *attrs;
    unsigned numAttrs;
} CUlaunchConfig;

typedef struct {
    void *func;
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void **kernelParams, **extra, *kern, *ctx;
} CUDA_KERNEL_NODE_PARAMS;

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} CUgraphEdgeData;

typedef struct {
    _Alignas(128) uint64_t opaque[16];
} CUtensorMap;

#define MAP_TENSOR CUtensorMap *, int, uint32_t, void *, const uint64_t *, const uint64_t *
#define MAP_OPTIONS const uint32_t *, int, int, int, int

/* Each with the version of CUDA whose signature this is. */
#define CUDA_FUNCTIONS(X)                                                                                       \
    X(12000, cuInit, (unsigned))                                                                                \
    X(12000, cuDriverGetVersion, (int *))                                                                       \
    X(12000, cuGetErrorName, (CUresult, const char **))                                                         \
    X(12000, cuDeviceGetCount, (int *))                                                                         \
    X(12000, cuDeviceGet, (int *, int))                                                                         \
    X(12000, cuDeviceGetAttribute, (int *, int, int))                                                           \
    X(12000, cuDevicePrimaryCtxRetain, (void **, int))                                                          \
    X(12000, cuCtxGetDevice, (int *))                                                                           \
    X(12000, cuCtxSynchronize, (void))                                                                          \
    X(12000, cuCtxPushCurrent, (void *))                                                                        \
    X(12000, cuCtxPopCurrent, (void **))                                                                        \
    X(12000, cuThreadExchangeStreamCaptureMode, (int *))                                                        \
    X(12000, cuMemAlloc, (void **, size_t))                                                                     \
    X(12000, cuMemFree, (void *))                                                                               \
    X(12000, cuMemHostAlloc, (void **, size_t, unsigned))                                                       \
    X(12000, cuMemFreeHost, (void *))                                                                           \
    X(12000, cuMemcpyAsync, (void *, const void *, size_t, void *))                                             \
    X(12000, cuMemsetD8Async, (void *, unsigned char, size_t, void *))                                          \
    X(12000, cuMemsetD32Async, (void *, unsigned, size_t, void *))                                              \
    X(12000, cuPointerGetAttribute, (void *, int, const void *))                                                \
    X(12000, cuStreamCreate, (void **, unsigned))                                                               \
    X(12000, cuStreamDestroy, (void *))                                                                         \
    X(12000, cuStreamGetId, (void *, unsigned long long *))                                                     \
    X(12000, cuStreamSynchronize, (void *))                                                                     \
    X(12000, cuStreamWaitEvent, (void *, void *, unsigned))                                                     \
    X(12000, cuStreamIsCapturing, (void *, int *))                                                              \
    X(12000, cuStreamBeginCapture, (void *, int))                                                               \
    X(12000, cuStreamEndCapture, (void *, void **))                                                             \
    X(12000, cuEventCreate, (void **, unsigned))                                                                \
    X(12000, cuEventRecord, (void *, void *))                                                                   \
    X(12000, cuEventSynchronize, (void *))                                                                      \
    X(12000, cuEventDestroy, (void *))                                                                          \
    X(12000, cuModuleLoadData, (void **, const void *))                                                         \
    X(12000, cuModuleGetFunction, (void **, void *, const char *))                                              \
    X(12000, cuModuleUnload, (void *))                                                                          \
    X(12000, cuFuncSetAttribute, (void *, int, int))                                                            \
    X(12000, cuLaunchKernelEx, (const CUlaunchConfig *, void *, void **, void **))                              \
    X(12000, cuTensorMapEncodeTiled, (MAP_TENSOR, const uint32_t *, MAP_OPTIONS))                               \
    X(12000, cuTensorMapEncodeIm2col, (MAP_TENSOR, const int *, const int *, uint32_t, uint32_t, MAP_OPTIONS))  \
    X(12000, cuGraphCreate, (void **, unsigned))                                                                \
    X(12000, cuGraphDestroy, (void *))                                                                          \
    X(12000, cuGraphAddEmptyNode, (void **, void *, void *const *, size_t))                                     \
    X(12000, cuGraphAddKernelNode, (void **, void *, void *const *, size_t, const CUDA_KERNEL_NODE_PARAMS *))   \
    X(12030, cuGraphAddDependencies, (void *, void *const *, void *const *, const CUgraphEdgeData *, size_t))   \
    X(12000, cuGraphInstantiateWithFlags, (void **, void *, unsigned long long))                                \
    X(12000, cuGraphLaunch, (void *, void *))                                                                   \
    X(12000, cuGraphExecDestroy, (void *))

/* Filled by `cuda_device_count`. A function that the driver lacks gives CUDA_ERROR_NOT_FOUND. */
extern struct Cuda {
#define X(version, name, parameters) CUresult(*name) parameters;
    CUDA_FUNCTIONS(X)
#undef X
} cuda;

/* 0 if there is no driver. The first call starts CUDA, but makes no context. */
int cuda_device_count(void);

/* Makes a device's primary context current, until `cuda_leave`. */
CUresult cuda_enter(int device, int *mode);
void cuda_leave(int mode);

/* `action` completes the sentence "Cannot ...". */
hotroute_status cuda_failure(CUresult result, const char *action);

static inline hotroute_status cuda_check(CUresult result, const char *action) {
    return result ? cuda_failure(result, action) : HOTROUTE_OK;
}

#define CU(call, action) TRY(cuda_check(cuda.call, action))

/* Evaluates a hotroute_status in the device's primary context, and leaves the thread as it was. */
#define ON_DEVICE(device, call)                                                          \
    ({                                                                                   \
        int mode_;                                                                       \
        hotroute_status status_ = cuda_check(cuda_enter(device, &mode_), "use the GPU"); \
        if (!status_) {                                                                  \
            status_ = (call);                                                            \
            cuda_leave(mode_);                                                           \
        }                                                                                \
        status_;                                                                         \
    })

#endif
