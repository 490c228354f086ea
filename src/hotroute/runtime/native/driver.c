#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

enum { MOST_DEVICES = 64 };

struct Cuda cuda;

static int device_count;
static void *_Atomic contexts[MOST_DEVICES]; /* Retained until the process ends, as the CUDA runtime does. */

static CUresult missing(void) { return CUDA_ERROR_NOT_FOUND; }

static void start(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function;
    CUresult (*find)(const char *, void **, int, uint64_t, int *) =
        driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
#define X(version, name, parameters)                                                                    \
    if (!find || find(#name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL) || !function) \
        function = missing;                                                                             \
    cuda.name = function;
    CUDA_FUNCTIONS(X)
#undef X
    int count;
    if (!cuda.cuInit(0) && !cuda.cuDeviceGetCount(&count)) device_count = count < MOST_DEVICES ? count : MOST_DEVICES;
}

int cuda_device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return device_count;
}

/* The capture mode is relaxed, since otherwise allocating or waiting would ruin a capture in another thread. */
CUresult cuda_enter(int device, int *mode) {
    CUresult result;
    void *context = contexts[device];
    if (!context) {
        int handle;
        if ((result = cuda.cuDeviceGet(&handle, device)) || (result = cuda.cuDevicePrimaryCtxRetain(&context, handle)))
            return result;
        contexts[device] = context;
    }
    if ((result = cuda.cuCtxPushCurrent(context))) return result;
    *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if ((result = cuda.cuThreadExchangeStreamCaptureMode(mode))) cuda.cuCtxPopCurrent(&context);
    return result;
}

void cuda_leave(int mode) {
    void *context;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    cuda.cuCtxPopCurrent(&context);
}

hotroute_status cuda_failure(CUresult result, const char *action) {
    const char *name = NULL, *reason = "the CUDA driver refused";
    cuda.cuGetErrorName(result, &name);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        reason = "the GPU is out of memory; free some, use fewer contexts, or build a smaller profile";
    if (result == CUDA_ERROR_ILLEGAL_ADDRESS)
        reason = "a kernel faulted, perhaps on bound memory that was freed or is too small; restart the process";
    hotroute_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? HOTROUTE_OUT_OF_MEMORY : HOTROUTE_CUDA_ERROR;
    return fail(status, "Cannot %s: %s (%s)", action, reason, name ? name : "unknown error");
}
