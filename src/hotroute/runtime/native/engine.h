/* A plan on a GPU: the weights and kernels that all of its contexts share. Nothing in it changes after loading. */

#ifndef HOTROUTE_ENGINE_H
#define HOTROUTE_ENGINE_H

#include <stdatomic.h>

#include "archive.h"
#include "driver.h"
#include "form.h"

typedef struct {
    void *module, *function;
} LoadedKernel;

struct hotroute_engine {
    atomic_int references;
    int device, driver_version, tensor_count; /* The count leaves out internal tensors. */
    Form form;
    LoadedKernel *kernels;
    void *weights, *ones;
    void *cublaslt; /* A handle, if any step needs one. */
};

hotroute_status engine_load(const Archive *archive, int device, hotroute_engine **out);

/* Refuses a number that is not that of a tensor which the caller can see. */
hotroute_status engine_tensor(const hotroute_engine *engine, int number, const Tensor **tensor);

static inline const char *text_of(const hotroute_engine *engine, Text text) { return engine->form.text + text; }

/* An address even for no bytes. It is written only on success. */
hotroute_status allocate(void **memory, Word bytes);

#endif
