#include "engine.h"

#include <stdlib.h>
#include <string.h>

#include "checksum.h"
#include "gemm.h"

enum { BLOCK_BYTES = 1 << 20, BLOCKS = 2, FLOAT32_ONE = 0x3F800000 };

/* Pinned blocks, so that one is read and checked while the other is copied. */
typedef struct {
    void *stream, *memory, *copied[BLOCKS];
} Staging;

hotroute_status allocate(void **memory, Word bytes) {
    void *made;
    CU(cuMemAlloc(&made, bytes ? (size_t)bytes : 1), "allocate GPU memory");
    *memory = made;
    return HOTROUTE_OK;
}

static hotroute_status upload_through(Staging *staging, hotroute_engine *engine, const Archive *archive) {
    const Word *bytes = engine->form.header->bytes;
    const Member *member = archive_find(archive, "weights.bin");
    if (!member || member->bytes != (uint64_t)bytes[BASE_WEIGHTS]) return damaged("its weights have the wrong length");
    TRY(allocate(&engine->weights, bytes[BASE_WEIGHTS]));
    CU(cuStreamCreate(&staging->stream, CU_STREAM_NON_BLOCKING), "create a stream");
    CU(cuMemHostAlloc(&staging->memory, BLOCKS * BLOCK_BYTES, 0), "allocate pinned host memory");
    for (int slot = 0; slot < BLOCKS; slot++)
        CU(cuEventCreate(&staging->copied[slot], CU_EVENT_DISABLE_TIMING), "create an event");
    uint32_t sum = 0;
    for (uint64_t done = 0, slot = 0; done < member->bytes; done += BLOCK_BYTES, slot = (slot + 1) % BLOCKS) {
        size_t size = member->bytes - done < BLOCK_BYTES ? member->bytes - done : BLOCK_BYTES;
        char *block = (char *)staging->memory + slot * BLOCK_BYTES;
        CU(cuEventSynchronize(staging->copied[slot]), "copy the weights to the GPU");
        TRY(archive_read(archive, member->start + done, block, size));
        sum = checksum(sum, block, size);
        CU(cuMemcpyAsync((char *)engine->weights + done, block, size, staging->stream), "copy the weights to the GPU");
        CU(cuEventRecord(staging->copied[slot], staging->stream), "record an event");
    }
    if (sum != member->checksum) return damaged("its member weights.bin fails its checksum");
    if (bytes[BASE_ONES]) { /* cuBLASLt scales the columns of an FP8 product only if it scales the rows too. */
        TRY(allocate(&engine->ones, bytes[BASE_ONES]));
        CU(cuMemsetD32Async(engine->ones, FLOAT32_ONE, (size_t)bytes[BASE_ONES] / 4, staging->stream),
           "fill GPU memory");
    }
    return cuda_check(cuda.cuStreamSynchronize(staging->stream), "copy the weights to the GPU");
}

static hotroute_status upload_weights(hotroute_engine *engine, const Archive *archive) {
    Staging staging = {0};
    hotroute_status status = upload_through(&staging, engine, archive);
    if (staging.stream) cuda.cuStreamSynchronize(staging.stream), cuda.cuStreamDestroy(staging.stream);
    for (int slot = 0; slot < BLOCKS; slot++)
        if (staging.copied[slot]) cuda.cuEventDestroy(staging.copied[slot]);
    if (staging.memory) cuda.cuMemFreeHost(staging.memory);
    return status;
}

static hotroute_status load_kernel(const hotroute_engine *engine, const Archive *archive, const Binary *binary,
                                   LoadedKernel *kernel) {
    void *cubin, *module;
    size_t bytes;
    hotroute_status status = archive_extract(archive, text_of(engine, binary->member), &cubin, &bytes);
    if (!status) status = cuda_check(cuda.cuModuleLoadData(&module, cubin), "load a kernel");
    free(cubin);
    TRY(status);
    CU(cuModuleGetFunction(&kernel->function, kernel->module = module, text_of(engine, binary->entry)),
       "find a kernel");
    CU(cuFuncSetAttribute(kernel->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)binary->shared),
       "give a kernel its shared memory");
    return HOTROUTE_OK;
}

static hotroute_status load_onto_device(hotroute_engine *engine, const Archive *archive) {
    const Form *form = &engine->form;
    int handle, major, minor;
    CU(cuDriverGetVersion(&engine->driver_version), "query the driver");
    CU(cuDeviceGet(&handle, engine->device), "query the GPU");
    CU(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle), "query the GPU");
    CU(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle), "query the GPU");
    if (form->header->capability != 10 * major + minor)
        return fail(HOTROUTE_UNSUPPORTED_PLAN,
                    "This plan was built for sm_%" PRId64
                    ", but this GPU is sm_%d; run `hotroute rebuild` on this GPU, "
                    "or with --target sm_%d",
                    form->header->capability, 10 * major + minor, 10 * major + minor);
    EACH(program, form->programs)
        if (program->gemms.count && !engine->cublaslt) TRY(cublaslt_open(&engine->cublaslt));
    if (!(engine->kernels = calloc((size_t)form->kernels.count + 1, sizeof *engine->kernels))) return no_memory();
    EACH(binary, form->kernels)
        TRY(load_kernel(engine, archive, binary, &engine->kernels[binary - form->kernels.rows]));
    return upload_weights(engine, archive);
}

static hotroute_status load(hotroute_engine *engine, const Archive *archive, int device) {
    if (!archive_find(archive, "native.bin"))
        return fail(HOTROUTE_UNSUPPORTED_PLAN, "The native runtime cannot run this plan: it has no native form, as a "
                                               "plan of format 1 has none; run `hotroute rebuild` on it");
    void *words;
    size_t bytes;
    hotroute_status status = archive_extract(archive, "native.bin", &words, &bytes);
    if (status) return free(words), status;
    TRY(form_open(&engine->form, words, bytes));
    EACH(tensor, engine->form.tensors) engine->tensor_count += tensor->role != ROLE_INTERNAL;

    int count = cuda_device_count();
    if (!count) return fail(HOTROUTE_CUDA_ERROR, "No GPU was found; check the NVIDIA driver and CUDA_VISIBLE_DEVICES");
    if (device == HOTROUTE_CURRENT_DEVICE && cuda.cuCtxGetDevice(&device)) device = 0;
    if (device < 0 || device >= count) return invalid("There is no device %d; this machine has %d", device, count);
    engine->device = device;
    return ON_DEVICE(device, load_onto_device(engine, archive));
}

hotroute_status engine_load(const Archive *archive, int device, hotroute_engine **out) {
    hotroute_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return no_memory();
    atomic_init(&engine->references, 1);
    engine->device = NONE;
    hotroute_status status = load(engine, archive, device);
    if (status) hotroute_engine_destroy(engine);
    else *out = engine;
    return status;
}

hotroute_status hotroute_load_file(const char *path, int device, hotroute_engine **engine) {
    REQUIRE(engine);
    *engine = NULL;
    REQUIRE(path);
    Archive archive;
    hotroute_status status = archive_open_file(&archive, path) ?: engine_load(&archive, device, engine);
    archive_close(&archive);
    return status;
}

hotroute_status hotroute_load_memory(const void *plan, size_t bytes, int device, hotroute_engine **engine) {
    REQUIRE(engine);
    *engine = NULL;
    REQUIRE(plan);
    Archive archive;
    hotroute_status status = archive_open_memory(&archive, plan, bytes) ?: engine_load(&archive, device, engine);
    archive_close(&archive);
    return status;
}

void hotroute_engine_destroy(hotroute_engine *engine) {
    if (!engine || --engine->references) return;
    int mode;
    if (engine->device != NONE && !cuda_enter(engine->device, &mode)) {
        for (Word number = 0; engine->kernels && number < engine->form.kernels.count; number++)
            if (engine->kernels[number].module) cuda.cuModuleUnload(engine->kernels[number].module);
        if (engine->weights) cuda.cuMemFree(engine->weights);
        if (engine->ones) cuda.cuMemFree(engine->ones);
        if (engine->cublaslt) cublaslt_close(engine->cublaslt);
        cuda_leave(mode);
    }
    free(engine->kernels);
    form_close(&engine->form);
    free(engine);
}

int hotroute_tensor_count(const hotroute_engine *engine) { return engine ? engine->tensor_count : 0; }

int hotroute_profile_count(const hotroute_engine *engine) { return engine ? (int)engine->form.header->profiles : 0; }

size_t hotroute_arena_bytes(const hotroute_engine *engine) {
    return engine ? (size_t)engine->form.header->arena_bytes : 0;
}

hotroute_status engine_tensor(const hotroute_engine *engine, int number, const Tensor **tensor) {
    if (number < 0 || number >= engine->tensor_count)
        return invalid("There is no tensor %d; the engine has %d", number, engine->tensor_count);
    *tensor = &engine->form.tensors.rows[number];
    return HOTROUTE_OK;
}

hotroute_status hotroute_find_tensor(const hotroute_engine *engine, const char *name, int *tensor) {
    REQUIRE(engine);
    REQUIRE(name);
    REQUIRE(tensor);
    for (int number = 0; number < engine->tensor_count; number++)
        if (!strcmp(text_of(engine, engine->form.tensors.rows[number].name), name))
            return *tensor = number, HOTROUTE_OK;
    return invalid("The engine has no input, output or state '%s'", name);
}

hotroute_status hotroute_describe_tensor(const hotroute_engine *engine, int number, hotroute_tensor *out) {
    REQUIRE(engine);
    REQUIRE(out);
    const Tensor *tensor;
    TRY(engine_tensor(engine, number, &tensor));
    *out = (hotroute_tensor){
        .name = text_of(engine, tensor->name),
        .role = (hotroute_role)tensor->role,
        .type = (hotroute_type)tensor->type,
        .element_bytes = (int32_t)tensor->element_bytes,
        .decides_shapes = tensor->decides != 0,
        .max_bytes = (size_t)tensor->max_bytes,
        .shape.rank = (int32_t)tensor->rank,
    };
    memcpy(out->shape.sizes, tensor->shape, sizeof tensor->shape);
    return HOTROUTE_OK;
}

hotroute_status hotroute_profile_shape(const hotroute_engine *engine, int profile, int input, hotroute_bound bound,
                                       hotroute_shape *shape) {
    REQUIRE(engine);
    REQUIRE(shape);
    const Tensor *tensor;
    TRY(engine_tensor(engine, input, &tensor));
    if (tensor->role == HOTROUTE_OUTPUT) return invalid("'%s' is an output", text_of(engine, tensor->name));
    if (profile < 0 || profile >= hotroute_profile_count(engine))
        return invalid("There is no profile %d; the engine has %d", profile, hotroute_profile_count(engine));
    if ((unsigned)bound > HOTROUTE_MAX) return invalid("%d is not a hotroute_bound", bound);
    const Program *program = &engine->form.programs.rows[profile];
    *shape = (hotroute_shape){.rank = (int32_t)tensor->rank};
    for (int axis = 0; axis < shape->rank; axis++) {
        const Node *node = &program->nodes.rows[program->lists.rows[program->shapes.rows[input].axes.start + axis]];
        shape->sizes[axis] = node->op == OP_SYMBOL ? program->symbols.rows[node->left].bounds[bound] : node->left;
    }
    return HOTROUTE_OK;
}
