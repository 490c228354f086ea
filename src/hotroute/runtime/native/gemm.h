/* Matmuls on cuBLASLt, which is loaded only if a plan calls it. The GPU's context must be current. */

#ifndef HOTROUTE_GEMM_H
#define HOTROUTE_GEMM_H

#include "form.h"

hotroute_status cublaslt_open(void **handle);
void cublaslt_close(void *handle);

/* A `Gemm` at fixed sizes and addresses. */
typedef struct Matmul Matmul;

/* `version` is that of the library that chose the step's algorithm. Destroy `*out` even after a failure. */
hotroute_status matmul_create(void *handle, Word version, const Gemm *gemm, const Word *values, void *const *bases,
                              Matmul **out);
hotroute_status matmul_enqueue(const Matmul *matmul, void *stream);
void matmul_destroy(Matmul *matmul);

static inline void *located(void *const *bases, Address address) {
    return (void *)((uintptr_t)bases[address.base] + (uintptr_t)address.offset);
}

#endif
