/* Runs a plan with no Python. Link with libhotroute; `hotroute native --cflags --libs` prints the flags.
 *
 * Any thread may call any function. An engine is shared by its contexts, whose runs may overlap. The calls on one
 * context take turns, and so do its runs, whichever streams they are on. The calling thread's current CUDA context is
 * left as it was: all work is in the GPU's primary context, which the CUDA runtime also uses.
 */

#ifndef HOTROUTE_RUNTIME_H
#define HOTROUTE_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef HOTROUTE_API
#define HOTROUTE_API __attribute__((visibility("default")))
#endif

#define HOTROUTE_MAX_RANK 8
#define HOTROUTE_CURRENT_DEVICE (-1) /* That of the thread's current CUDA context, or device 0 if it has none. */
#define HOTROUTE_UNKNOWN_SIZE SIZE_MAX

typedef enum hotroute_status {
    HOTROUTE_OK = 0,
    HOTROUTE_INVALID_ARGUMENT = 1, /* Nothing was changed, and nothing was enqueued. */
    HOTROUTE_IO_ERROR = 2,
    HOTROUTE_DAMAGED_PLAN = 3,
    HOTROUTE_UNSUPPORTED_PLAN = 4, /* It is sound, but needs Python, another GPU or another version. */
    HOTROUTE_OUT_OF_MEMORY = 5,
    HOTROUTE_CUDA_ERROR = 6,
    HOTROUTE_FAULT = 7 /* A kernel met an index out of range, or a value that its type cannot hold. */
} hotroute_status;

/* The numbers are ONNX's. */
typedef enum hotroute_type {
    HOTROUTE_FLOAT32 = 1,
    HOTROUTE_UINT8 = 2,
    HOTROUTE_INT8 = 3,
    HOTROUTE_UINT16 = 4,
    HOTROUTE_INT16 = 5,
    HOTROUTE_INT32 = 6,
    HOTROUTE_INT64 = 7,
    HOTROUTE_BOOL = 9,
    HOTROUTE_FLOAT16 = 10,
    HOTROUTE_FLOAT64 = 11,
    HOTROUTE_UINT32 = 12,
    HOTROUTE_UINT64 = 13,
    HOTROUTE_BFLOAT16 = 16,
    HOTROUTE_FLOAT8_E4M3 = 17
} hotroute_type;

typedef enum hotroute_role { HOTROUTE_INPUT = 0, HOTROUTE_OUTPUT = 1, HOTROUTE_STATE = 2 } hotroute_role;
typedef enum hotroute_bound { HOTROUTE_MIN = 0, HOTROUTE_OPT = 1, HOTROUTE_MAX = 2 } hotroute_bound;

typedef struct hotroute_shape {
    int32_t rank;
    int64_t sizes[HOTROUTE_MAX_RANK];
} hotroute_shape;

/* Tensors are dense and row-major. */
typedef struct hotroute_tensor {
    const char *name; /* It lives as long as the engine. */
    hotroute_role role;
    hotroute_type type;
    int32_t element_bytes;
    int32_t decides_shapes; /* The host reads this input's values, so it may also be bound to host memory. */
    size_t max_bytes;       /* Enough for any shape that the engine takes. */
    hotroute_shape shape;   /* -1 where an axis varies. */
} hotroute_tensor;

typedef struct hotroute_engine hotroute_engine;
typedef struct hotroute_context hotroute_context;

HOTROUTE_API const char *hotroute_version(void);

/* Why this thread's last failed call failed, and what to do about it. */
HOTROUTE_API const char *hotroute_error_message(void);

/* The file, or the memory, is not used after the call. A plan holds native code: load only those that you trust. */
HOTROUTE_API hotroute_status hotroute_load_file(const char *path, int device, hotroute_engine **engine);
HOTROUTE_API hotroute_status hotroute_load_memory(const void *plan, size_t bytes, int device, hotroute_engine **engine);

/* Its memory is freed once its contexts too are gone. Null is ignored. */
HOTROUTE_API void hotroute_engine_destroy(hotroute_engine *engine);

/* Tensors are numbered from 0: the inputs in the model's order, then the outputs, then the state. */
HOTROUTE_API int hotroute_tensor_count(const hotroute_engine *engine);
HOTROUTE_API hotroute_status hotroute_find_tensor(const hotroute_engine *engine, const char *name, int *tensor);
HOTROUTE_API hotroute_status hotroute_describe_tensor(const hotroute_engine *engine, int tensor, hotroute_tensor *out);

/* A run uses the first profile that takes its inputs. */
HOTROUTE_API int hotroute_profile_count(const hotroute_engine *engine);
HOTROUTE_API hotroute_status hotroute_profile_shape(const hotroute_engine *engine, int profile, int input,
                                                    hotroute_bound bound, hotroute_shape *shape);

/* The GPU memory that each context takes for the tensors between steps. */
HOTROUTE_API size_t hotroute_arena_bytes(const hotroute_engine *engine);

HOTROUTE_API hotroute_status hotroute_context_create(hotroute_engine *engine, hotroute_context **context);

/* Waits for its runs. Null is ignored. */
HOTROUTE_API void hotroute_context_destroy(hotroute_context *context);

/* Needed for each input that has an axis that varies. Ranges are checked when all the shapes are used together. */
HOTROUTE_API hotroute_status hotroute_set_shape(hotroute_context *context, int input, const hotroute_shape *shape);

/* For an output, the shape that the next run gives it. For state, the shape that it has now. Inputs that decide
   shapes are read at once, so whatever writes them must have finished. */
HOTROUTE_API hotroute_status hotroute_get_shape(hotroute_context *context, int tensor, hotroute_shape *shape);

/* Gives an input or an output `bytes` of the GPU's memory, until it is bound again. A run that needs more is refused.
   An address that is not a multiple of 16 costs a copy. */
HOTROUTE_API hotroute_status hotroute_bind(hotroute_context *context, int tensor, void *address, size_t bytes);

/* Starts a run on a cudaStream_t or a CUstream. If the stream is being captured, the run joins that graph. */
HOTROUTE_API hotroute_status hotroute_enqueue(hotroute_context *context, void *stream);

/* Gives HOTROUTE_FAULT if a run since the last check has met one: its outputs are then wrong, and so is the state.
   With `wait` it first waits for those runs. Without, it sees only what the GPU has flagged so far. */
HOTROUTE_API hotroute_status hotroute_check(hotroute_context *context, int wait);

/* These wait for the context's runs. A reset takes growing axes to their least size, and all else to zeros. `data` is
   host memory, dense at the tensor's shape. */
HOTROUTE_API hotroute_status hotroute_reset_state(hotroute_context *context);
HOTROUTE_API hotroute_status hotroute_read_state(hotroute_context *context, int tensor, void *data, size_t bytes);
HOTROUTE_API hotroute_status hotroute_write_state(hotroute_context *context, int tensor, const hotroute_shape *shape,
                                                  const void *data, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
