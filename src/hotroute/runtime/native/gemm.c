/* It chooses as hotroute.runtime.cuda.cublaslt does, so both give the same bits. The numbers are cublasLt.h's. */

#include "gemm.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    CUDA_R_32F = 0,
    CUBLAS_STATUS_ALLOC_FAILED = 3,
    CUBLAS_STATUS_INVALID_VALUE = 7,
    CUBLAS_STATUS_NOT_SUPPORTED = 15,
    CUBLASLT_MATMUL_DESC_TRANSA = 3,
    CUBLASLT_MATMUL_DESC_TRANSB = 4,
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
    CUBLASLT_MATMUL_DESC_FAST_ACCUM = 25,
    CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31,
    CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32,
    CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3,
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5, /* B, C and D follow. */
    CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES = 16,   /* Here too. */
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
};

enum { OPERAND_ALIGNMENT = 16 /* The most that an algorithm may rely on, since bound memory is promised no more. */ };

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} Heuristic;

#define PROBLEM void *, void *, void *, void *, void *, void * /* A handle, an operation and four layouts. */
#define OPERAND void *, void *                                 /* An address and its layout. */
#define FUNCTIONS(X)                                                                                                   \
    X(size_t, GetVersion, (void))                                                                                      \
    X(const char *, GetStatusName, (int))                                                                              \
    X(int, Create, (void **))                                                                                          \
    X(int, Destroy, (void *))                                                                                          \
    X(int, MatrixLayoutCreate, (void **, int, uint64_t, uint64_t, int64_t))                                            \
    X(int, MatrixLayoutDestroy, (void *))                                                                              \
    X(int, MatmulDescCreate, (void **, int, int))                                                                      \
    X(int, MatmulDescDestroy, (void *))                                                                                \
    X(int, MatmulDescSetAttribute, (void *, int, const void *, size_t))                                                \
    X(int, MatmulPreferenceCreate, (void **))                                                                          \
    X(int, MatmulPreferenceDestroy, (void *))                                                                          \
    X(int, MatmulPreferenceSetAttribute, (void *, int, const void *, size_t))                                          \
    X(int, MatmulAlgoGetHeuristic, (PROBLEM, void *, int, Heuristic *, int *))                                         \
    X(int, MatmulAlgoCheck, (PROBLEM, const void *, Heuristic *))                                                      \
    X(int, MatmulAlgoCapGetAttribute, (const void *, int, void *, size_t, size_t *))                                   \
    X(int, Matmul,                                                                                                     \
      (void *, void *, const float *, OPERAND, OPERAND, const float *, OPERAND, OPERAND, const void *, void *, size_t, \
       void *))

static struct {
#define X(result, name, parameters) result(*name) parameters;
    FUNCTIONS(X)
#undef X
    bool found;
} lt;

struct Matmul {
    void *handle, *operation, *layouts[4], *addresses[4], *workspace;
    uint32_t alignments[4];
    size_t workspace_bytes;
    uint64_t algorithm[8];
    float beta;
};

#define PROBLEM_OF(m) (m)->handle, (m)->operation, (m)->layouts[0], (m)->layouts[1], (m)->layouts[2], (m)->layouts[3]
#define SET(setter, object, attribute, type, value) lt.setter(object, attribute, &(type){value}, sizeof(type))
#define DESCRIBE(matmul, attribute, type, value)                                                               \
    TRY(check(SET(MatmulDescSetAttribute, (matmul)->operation, CUBLASLT_MATMUL_DESC_##attribute, type, value), \
              "describe a matmul"))

static void find_library(void) {
    void *library = dlopen("libcublasLt.so.13", RTLD_NOW) ?: dlopen("libcublasLt.so.12", RTLD_NOW);
    if (!library) return;
#define X(result, name, parameters) \
    if (!(lt.name = dlsym(library, "cublasLt" #name))) return;
    FUNCTIONS(X)
#undef X
    lt.found = true;
}

static hotroute_status check(int status, const char *action) {
    if (!status) return HOTROUTE_OK;
    return fail(status == CUBLAS_STATUS_ALLOC_FAILED ? HOTROUTE_OUT_OF_MEMORY : HOTROUTE_CUDA_ERROR,
                "cuBLASLt cannot %s (%s)", action, lt.GetStatusName(status));
}

hotroute_status cublaslt_open(void **handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_library);
    if (!lt.found)
        return fail(HOTROUTE_UNSUPPORTED_PLAN,
                    "This plan calls cuBLASLt, and libcublasLt.so.13 was not found; put it on "
                    "the library path, or run `hotroute rebuild --route=-matmul.cublaslt=off`");
    void *made;
    TRY(check(lt.Create(&made), "start"));
    *handle = made;
    return HOTROUTE_OK;
}

void cublaslt_close(void *handle) { lt.Destroy(handle); }

static hotroute_status describe(Matmul *matmul, const Gemm *gemm, const Word *values, void *const *bases) {
    for (int operand = 0; operand < 4; operand++) {
        const Matrix *matrix = &gemm->matrices[operand];
        Word inner = values[matrix->inner], outer = values[matrix->outer], pitch = values[matrix->pitch];
        if (outer <= 1 || !inner) { /* The pitch is never used, but the library still checks it. */
            if (pitch < inner) pitch = inner;
            if (pitch < 1) pitch = 1;
        }
        matmul->addresses[operand] = located(bases, matrix->address);
        uint64_t bits = (uintptr_t)matmul->addresses[operand] | (uint64_t)pitch * (uint64_t)matrix->element_bytes;
        matmul->alignments[operand] = 1u << __builtin_ctzll(bits | OPERAND_ALIGNMENT);
        TRY(check(lt.MatrixLayoutCreate(&matmul->layouts[operand], (int)matrix->type, (uint64_t)inner, (uint64_t)outer,
                                        pitch),
                  "describe a matrix"));
    }
    TRY(check(lt.MatmulDescCreate(&matmul->operation, (int)gemm->compute, CUDA_R_32F), "describe a matmul"));
    DESCRIBE(matmul, TRANSA, int32_t, gemm->matrices[0].transposed != 0);
    DESCRIBE(matmul, TRANSB, int32_t, gemm->matrices[1].transposed != 0);
    DESCRIBE(matmul, EPILOGUE, uint32_t, (uint32_t)gemm->epilogue);
    if (gemm->bias.base) DESCRIBE(matmul, BIAS_POINTER, void *, located(bases, gemm->bias));
    if (gemm->scales.base) {
        DESCRIBE(matmul, FAST_ACCUM, int8_t, 1);
        DESCRIBE(matmul, A_SCALE_POINTER, void *, located(bases, gemm->scales));
        DESCRIBE(matmul, A_SCALE_MODE, int32_t, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
        DESCRIBE(matmul, B_SCALE_POINTER, void *, bases[BASE_ONES]);
        DESCRIBE(matmul, B_SCALE_MODE, int32_t, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    }
    return HOTROUTE_OK;
}

static bool suits(const Matmul *matmul) {
    Heuristic result = {0};
    if (lt.MatmulAlgoCheck(PROBLEM_OF(matmul), matmul->algorithm, &result)) return false;
    for (int operand = 0; operand < 4; operand++) { /* That check sees no addresses. */
        uint32_t needed, had = matmul->alignments[operand];
        size_t written;
        int attribute = CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES + operand;
        if (had < OPERAND_ALIGNMENT &&
            (lt.MatmulAlgoCapGetAttribute(matmul->algorithm, attribute, &needed, sizeof needed, &written) ||
             needed > had))
            return false;
    }
    return result.workspace_bytes <= matmul->workspace_bytes;
}

/* The heuristic's first choice among those that sum partial results in float32. */
static hotroute_status choose(Matmul *matmul) {
    void *preference;
    TRY(check(lt.MatmulPreferenceCreate(&preference), "choose an algorithm"));
#define PREFER(attribute, type, value) \
    SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_##attribute, type, value)
    int status = PREFER(MAX_WORKSPACE_BYTES, uint64_t, matmul->workspace_bytes), count = 0;
    status = status ?: PREFER(REDUCTION_SCHEME_MASK, uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (int operand = 0; operand < 4; operand++)
        status = status ?: PREFER(MIN_ALIGNMENT_A_BYTES + operand, uint32_t, matmul->alignments[operand]);
    Heuristic result = {0};
    status = status ?: lt.MatmulAlgoGetHeuristic(PROBLEM_OF(matmul), preference, 1, &result, &count);
    lt.MatmulPreferenceDestroy(preference);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE)
        TRY(check(status, "choose an algorithm"));
    if (status || !count || result.state)
        return fail(HOTROUTE_CUDA_ERROR, "cuBLASLt has no algorithm for a matmul at these shapes; "
                                         "run `hotroute rebuild --route=-matmul.cublaslt=off`");
    memcpy(matmul->algorithm, result.algorithm, sizeof result.algorithm);
    return HOTROUTE_OK;
}

hotroute_status matmul_create(void *handle, Word version, const Gemm *gemm, const Word *values, void *const *bases,
                              Matmul **out) {
    Matmul *matmul = *out = malloc(sizeof *matmul);
    if (!matmul) return no_memory();
    *matmul = (Matmul){
        .handle = handle,
        .workspace = located(bases, gemm->workspace),
        .workspace_bytes = (size_t)gemm->workspace_bytes,
        .beta = gemm->has_addend != 0,
    };
    memcpy(matmul->algorithm, gemm->algorithm, sizeof matmul->algorithm);
    TRY(describe(matmul, gemm, values, bases));
    /* An algorithm's bytes mean something only to the version that made them. */
    return gemm->has_algorithm && (size_t)version == lt.GetVersion() && suits(matmul) ? HOTROUTE_OK : choose(matmul);
}

hotroute_status matmul_enqueue(const Matmul *matmul, void *stream) {
    static const float alpha = 1;
    void *const *at = matmul->addresses, *const *layouts = matmul->layouts;
    return check(lt.Matmul(matmul->handle, matmul->operation, &alpha, at[0], layouts[0], at[1], layouts[1],
                           &matmul->beta, at[2], layouts[2], at[3], layouts[3], matmul->algorithm, matmul->workspace,
                           matmul->workspace_bytes, stream),
                 "run a matmul");
}

void matmul_destroy(Matmul *matmul) {
    if (!matmul) return;
    for (int operand = 0; operand < 4; operand++)
        if (matmul->layouts[operand]) lt.MatrixLayoutDestroy(matmul->layouts[operand]);
    if (matmul->operation) lt.MatmulDescDestroy(matmul->operation);
    free(matmul);
}
