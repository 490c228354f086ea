#include "context.h"

#include <stdlib.h>
#include <string.h>

#define LEGACY_STREAM_ID (~0ull)

static const int OWNED_BASES[] = {BASE_COUNTERS, BASE_LENGTHS};

static Word larger(Word a, Word b) { return a > b ? a : b; }

static hotroute_status allocate_tables(hotroute_context *context) {
    const Form *form = &context->engine->form;
    Word symbols = 1, nodes = 1;
    EACH(program, form->programs)
        symbols = larger(symbols, program->symbols.count), nodes = larger(nodes, program->nodes.count);
    size_t tensors = (size_t)form->tensors.count, lengths = (size_t)form->header->bytes[BASE_LENGTHS] / 4;
    context->key_words = 1 + tensors + (size_t)symbols;
    bool made = (context->bindings = calloc(tensors + 1, sizeof(Binding))) &&
                (context->bases = calloc(BASE_TENSORS + tensors, sizeof(void *))) &&
                (context->symbols = calloc((size_t)symbols, sizeof(Word))) &&
                (context->setters = calloc((size_t)symbols, sizeof(int))) &&
                (context->values = calloc((size_t)nodes, sizeof(Word))) &&
                (context->key = calloc(context->key_words, sizeof(Word))) &&
                (context->lengths = calloc(lengths + 1, sizeof(Word)));
    return made ? HOTROUTE_OK : no_memory();
}

static hotroute_status start(hotroute_context *context) {
    const Form *form = &context->engine->form;
    const Word *bytes = form->header->bytes;
    TRY(allocate_tables(context));
    void **bases = context->bases;
    bases[BASE_WEIGHTS] = context->engine->weights, bases[BASE_ONES] = context->engine->ones;
    CU(cuStreamCreate(&context->stream, CU_STREAM_NON_BLOCKING), "create a stream");
    CU(cuEventCreate(&context->finished, CU_EVENT_DISABLE_TIMING), "create an event");
    TRY(allocate(&context->arenas[0], form->header->arena_bytes));
    for (size_t index = 0; index < sizeof OWNED_BASES / sizeof *OWNED_BASES; index++) {
        int base = OWNED_BASES[index];
        TRY(allocate(&bases[base], bytes[base]));
        if (bytes[base]) CU(cuMemsetD8Async(bases[base], 0, (size_t)bytes[base], context->stream), "fill GPU memory");
    }
    /* Under unified addressing, pinned host memory has the same address on the GPU. */
    void *flags;
    CU(cuMemHostAlloc(&flags, (size_t)bytes[BASE_FAULTS] + 4, CU_MEMHOSTALLOC_DEVICEMAP),
       "allocate pinned host memory");
    bases[BASE_FAULTS] = memset(flags, 0, (size_t)bytes[BASE_FAULTS] + 4);

    EACH(tensor, form->tensors) {
        Binding *binding = &context->bindings[tensor - form->tensors.rows];
        binding->shape.rank = (int32_t)tensor->rank;
        memcpy(binding->shape.sizes, tensor->shape, sizeof tensor->shape);
        binding->has_shape = true;
        for (Word axis = 0; axis < tensor->rank; axis++) binding->has_shape &= tensor->shape[axis] >= 0;
        if (tensor->role >= HOTROUTE_STATE) TRY(allocate(&binding->own, tensor->max_bytes));
        context->has_state |= tensor->role == HOTROUTE_STATE;
        context->has_deciding |= tensor->decides != 0;
    }
    return reset_state(context);
}

hotroute_status hotroute_context_create(hotroute_engine *engine, hotroute_context **context) {
    REQUIRE(context);
    *context = NULL;
    REQUIRE(engine);
    hotroute_context *made = malloc(sizeof *made);
    if (!made) return no_memory();
    *made = (hotroute_context){PTHREAD_MUTEX_INITIALIZER, .engine = engine};
    engine->references++;
    hotroute_status status = IN_CONTEXT(made, start(made));
    if (status) hotroute_context_destroy(made);
    else *context = made;
    return status;
}

void hotroute_context_destroy(hotroute_context *context) {
    if (!context) return;
    int mode;
    bool entered = !cuda_enter(context->engine->device, &mode); /* If not, these calls fail, and do no harm. */
    if (context->finished) cuda.cuEventSynchronize(context->finished), cuda.cuEventDestroy(context->finished);
    if (context->stream) cuda.cuStreamSynchronize(context->stream), cuda.cuStreamDestroy(context->stream);
    for (Kept *kept = context->kept; kept < context->kept + SCHEDULES_KEPT; kept++)
        schedule_destroy(kept->schedule), free(kept->key);
    for (Word tensor = 0; context->bindings && tensor < context->engine->form.tensors.count; tensor++) {
        if (context->bindings[tensor].own) cuda.cuMemFree(context->bindings[tensor].own);
        free(context->bindings[tensor].values);
    }
    for (size_t index = 0; context->bases && index < sizeof OWNED_BASES / sizeof *OWNED_BASES; index++)
        if (context->bases[OWNED_BASES[index]]) cuda.cuMemFree(context->bases[OWNED_BASES[index]]);
    for (int arena = 0; arena < 2; arena++)
        if (context->arenas[arena]) cuda.cuMemFree(context->arenas[arena]);
    if (context->bases && context->bases[BASE_FAULTS]) cuda.cuMemFreeHost(context->bases[BASE_FAULTS]);
    if (entered) cuda_leave(mode);
    free(context->bindings), free(context->bases), free(context->symbols), free(context->setters);
    free(context->values), free(context->key), free(context->lengths);
    hotroute_engine_destroy(context->engine);
    pthread_mutex_destroy(&context->lock);
    free(context);
}

hotroute_status hotroute_set_shape(hotroute_context *context, int input, const hotroute_shape *shape) {
    REQUIRE(context);
    REQUIRE(shape);
    const Tensor *tensor;
    TRY(engine_tensor(context->engine, input, &tensor));
    const char *name = name_of(context, input);
    if (tensor->role != HOTROUTE_INPUT) return invalid("'%s' is not an input, so its shape cannot be set", name);
    if (shape->rank != tensor->rank)
        return invalid("Input '%s' has %" PRId64 " axes, not %d", name, tensor->rank, shape->rank);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->sizes[axis] < 0) return invalid("The axis %d of '%s' is negative", axis, name);
        if (tensor->shape[axis] >= 0 && shape->sizes[axis] != tensor->shape[axis])
            return invalid("The axis %d of '%s' is %" PRId64 ", but must be %" PRId64, axis, name, shape->sizes[axis],
                           tensor->shape[axis]);
    }
    pthread_mutex_lock(&context->lock);
    Binding *binding = &context->bindings[input];
    size_t bytes = (size_t)shape->rank * sizeof *shape->sizes;
    if (memcmp(binding->shape.sizes, shape->sizes, bytes)) context->program = NULL, context->current = NULL;
    memcpy(binding->shape.sizes, shape->sizes, bytes);
    binding->has_shape = true;
    pthread_mutex_unlock(&context->lock);
    return HOTROUTE_OK;
}

hotroute_status hotroute_get_shape(hotroute_context *context, int number, hotroute_shape *shape) {
    REQUIRE(context);
    REQUIRE(shape);
    const Tensor *tensor;
    TRY(engine_tensor(context->engine, number, &tensor));
    pthread_mutex_lock(&context->lock);
    hotroute_status status = HOTROUTE_OK;
    if (tensor->role == HOTROUTE_OUTPUT && (!context->program || context->has_deciding))
        status = ON_DEVICE(context->engine->device, resolve_shapes(context, context->stream));
    if (!status) *shape = context->bindings[number].shape;
    pthread_mutex_unlock(&context->lock);
    return status;
}

hotroute_status hotroute_bind(hotroute_context *context, int number, void *address, size_t bytes) {
    REQUIRE(context);
    const Tensor *tensor;
    TRY(engine_tensor(context->engine, number, &tensor));
    if (tensor->role == HOTROUTE_STATE)
        return invalid("'%s' is state, which stays in the context; use hotroute_write_state", name_of(context, number));
    pthread_mutex_lock(&context->lock);
    Binding *binding = &context->bindings[number];
    if (binding->address != address || binding->room != bytes) context->current = NULL;
    binding->address = address, binding->room = bytes;
    pthread_mutex_unlock(&context->lock);
    return HOTROUTE_OK;
}

static hotroute_status copy_tensors(const hotroute_context *context, Word role, void *stream) {
    for (Word number = 0; context->has_copies && number < context->engine->tensor_count; number++) {
        const Binding *binding = &context->bindings[number];
        if (!binding->is_copied || tensor_of(context, number)->role != role) continue;
        void *target = role == HOTROUTE_INPUT ? binding->own : binding->address;
        void *source = role == HOTROUTE_INPUT ? binding->address : binding->own;
        CU(cuMemcpyAsync(target, source, (size_t)binding->bytes, stream), "copy GPU memory");
    }
    return HOTROUTE_OK;
}

static hotroute_status write_lengths(hotroute_context *context, void *stream) {
    const Program *program = context->program;
    for (Word place = 0; place < program->lengths.count; place++) {
        Word length = context->values[program->lengths.rows[place]];
        if (length == context->lengths[place]) continue;
        CU(cuMemsetD32Async((int32_t *)context->bases[BASE_LENGTHS] + place, (unsigned)length, 1, stream),
           "write GPU memory");
        context->lengths[place] = length;
    }
    return HOTROUTE_OK;
}

static hotroute_status launch(hotroute_context *context, void *stream, bool is_captured) {
    TRY(copy_tensors(context, HOTROUTE_INPUT, stream));
    TRY(write_lengths(context, stream));
    TRY(is_captured ? schedule_launch_steps(context->current, stream) : schedule_enqueue(context->current, stream));
    return copy_tensors(context, HOTROUTE_OUTPUT, stream);
}

/* Runs share buffers, so each waits for the one before it. Streams are told apart by id, as handles are used again. */
static hotroute_status enqueue(hotroute_context *context, void *stream) {
    int is_captured = 0;
    unsigned long long id = LEGACY_STREAM_ID;
    if ((uintptr_t)stream > 1) {
        CU(cuStreamIsCapturing(stream, &is_captured), "use the given stream");
        if (!is_captured) CU(cuStreamGetId(stream, &id), "use the given stream");
    }
    if (is_captured && (context->has_deciding || context->engine->form.header->moves))
        return invalid("The host takes part in each run of this engine, since its state grows or moves or an input's "
                       "values decide shapes; enqueue it outside your CUDA graph");
    if (context->has_state) TRY(require_sound_state(context));
    TRY(resolve_shapes(context, stream));
    TRY(resolve_schedule(context));
    if (is_captured) return launch(context, stream, true);
    if (id != context->last_stream) CU(cuStreamWaitEvent(stream, context->finished, 0), "order two streams");
    hotroute_status status = launch(context, stream, false);
    CUresult recorded = cuda.cuEventRecord(context->finished, stream);
    context->last_stream = id;
    status = status ?: cuda_check(recorded, "record an event");
    if (context->has_state) status ? spoil_state(context) : advance_state(context);
    return status;
}

hotroute_status hotroute_enqueue(hotroute_context *context, void *stream) {
    REQUIRE(context);
    return IN_CONTEXT(context, enqueue(context, stream));
}

static bool is_flagged(const hotroute_context *context) {
    const volatile int32_t *flags = context->bases[BASE_FAULTS];
    for (Word flag = 0; flag < context->engine->form.header->bytes[BASE_FAULTS] / 4; flag++)
        if (flags[flag]) return true;
    return false;
}

/* The earliest fault is kept, since later ones may only follow from it. */
hotroute_status collect_faults(hotroute_context *context) {
    CU(cuEventSynchronize(context->finished), "finish the GPU's work");
    if (!is_flagged(context)) return HOTROUTE_OK;
    const Form *form = &context->engine->form;
    int32_t *flags = context->bases[BASE_FAULTS];
    EACH(program, form->programs)
        EACH(check, program->checks)
            if (!context->fault && flags[check->offset / 4]) context->fault = text_of(context->engine, check->message);
    if (!context->fault) context->fault = "A kernel flagged a fault that the plan does not list; build the plan again";
    memset(flags, 0, (size_t)form->header->bytes[BASE_FAULTS]);
    spoil_state(context);
    return HOTROUTE_OK;
}

hotroute_status hotroute_check(hotroute_context *context, int wait) {
    REQUIRE(context);
    pthread_mutex_lock(&context->lock);
    hotroute_status status = HOTROUTE_OK;
    if (wait || is_flagged(context)) status = ON_DEVICE(context->engine->device, collect_faults(context));
    if (!status && context->fault) status = fail(HOTROUTE_FAULT, "%s", context->fault), context->fault = NULL;
    pthread_mutex_unlock(&context->lock);
    return status;
}
