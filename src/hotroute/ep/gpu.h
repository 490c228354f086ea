/* The GPUs, and the streams that are open on each. ONNX Runtime allocates and copies
   with no session, and so perhaps with no Python, which is why this does not use hotroute.runtime.cuda. */

#ifndef HOTROUTE_GPU_H
#define HOTROUTE_GPU_H

#include <pthread.h>

#include "../runtime/native/driver.h"
#include "ort.h"

enum { MOST_GPUS = 8 /* ONNX Runtime takes no more devices from a factory. */ };

typedef struct Gpu {
    int ordinal;
    void *hardware, *memory_info; /* ONNX Runtime's descriptions of it, kept until the process ends. */
    pthread_rwlock_t lock;        /* Guards `streams`. */
    struct Stream *streams;
} Gpu;

typedef struct Stream {
    struct Stream *next;
    Gpu *gpu;
    void *handle;
    void *used;      /* Only if it is the application's, which may destroy it between runs: an event after our work. */
    bool of_session; /* All of one session's kernels run on it. */
} Stream;

/* Null if there is no such GPU, or no driver. The first call starts CUDA, but makes no context. */
Gpu *find_gpu(unsigned ordinal);

/* Evaluates a driver call in the GPU's primary context, and leaves the thread as it was. */
#define ON_GPU(gpu, call)                          \
    ({                                             \
        int mode_;                                 \
        CUresult result_ = cuda_enter((gpu)->ordinal, &mode_); \
        if (!result_) {                            \
            result_ = (call);                      \
            cuda_leave(mode_);                      \
        }                                          \
        result_;                                   \
    })

/* Null for success. `action` completes the sentence "Cannot ...". */
Status cuda_status(CUresult result, const char *action);

/* Makes a stream, unless `given` is one. A stream made here keeps order with CUDA's default stream, as PyTorch uses. */
Status stream_open(Gpu *gpu, void *given, bool of_session, Stream **out);
void stream_close(Stream *stream);

/* Within a run: waits for the stream, or records an event after our work on it. */
Status stream_synchronize(Stream *stream);
Status stream_record(Stream *stream);

/* At any time: waits for the work that we gave it. */
CUresult stream_wait_for_ours(Stream *stream);

/* Makes the later work of `waiter` wait for what `awaited` holds now. */
Status stream_wait_stream(Gpu *gpu, void *waiter, void *awaited);

bool is_session_stream(Gpu *gpu, void *handle);

/* Waits for our work on every open stream. A device-wide wait would ruin another thread's graph capture. */
CUresult synchronize_streams(Gpu *gpu);

#endif
