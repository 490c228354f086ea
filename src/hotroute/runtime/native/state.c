/* The state that a context keeps between runs. Some is updated in place, as the leading corner of a larger array that
   holds zeros elsewhere. The rest trades memory with its next value after each run. */

#include <stdlib.h>
#include <string.h>

#include "context.h"
#include "sizes.h"

#define EACH_STATE(number, context)                                           \
    for (Word number = 0; number < (context)->engine->tensor_count; number++) \
        if (tensor_of(context, number)->role == HOTROUTE_STATE)

static hotroute_status spoilt(void) {
    return invalid("A run failed, so the state is wrong; reset it, or write all of it");
}

hotroute_status require_sound_state(const hotroute_context *context) {
    EACH_STATE(number, context)
        if (context->bindings[number].is_spoilt) return spoilt();
    return HOTROUTE_OK;
}

void spoil_state(hotroute_context *context) {
    EACH_STATE(number, context) context->bindings[number].is_spoilt = true;
}

void advance_state(hotroute_context *context) {
    const Program *program = context->program;
    EACH_STATE(number, context) {
        Binding *binding = &context->bindings[number];
        for (int axis = 0; axis < binding->shape.rank; axis++)
            binding->shape.sizes[axis] = listed(program, context->values, program->shapes.rows[number].next, axis);
        binding->has_shape = true;
        Word spare = tensor_of(context, number)->spare;
        if (spare == NONE) continue;
        void *next = context->bindings[spare].own;
        context->bindings[spare].own = binding->own, binding->own = next;
    }
    context->program = NULL, context->current = NULL;
}

static hotroute_status clear(hotroute_context *context, Word number) {
    size_t bytes = (size_t)tensor_of(context, number)->max_bytes;
    context->bindings[number].is_spoilt = true; /* Until the caller has finished. */
    context->program = NULL, context->current = NULL;
    if (bytes) CU(cuMemsetD8Async(context->bindings[number].own, 0, bytes, context->stream), "fill GPU memory");
    return HOTROUTE_OK;
}

hotroute_status reset_state(hotroute_context *context) {
    TRY(collect_faults(context));
    EACH_STATE(number, context) TRY(clear(context, number));
    CU(cuStreamSynchronize(context->stream), "fill GPU memory");
    EACH_STATE(number, context) {
        Binding *binding = &context->bindings[number];
        memcpy(binding->shape.sizes, tensor_of(context, number)->least, sizeof binding->shape.sizes);
        binding->has_shape = binding->is_spoilt = false;
    }
    return HOTROUTE_OK;
}

/* The array on the GPU that holds state of one shape. */
typedef struct {
    const hotroute_shape *corner;
    hotroute_shape whole;
    Word element_bytes, corner_bytes, whole_bytes;
} Layout;

static hotroute_status lay_out(const hotroute_context *context, Word number, const hotroute_shape *shape, size_t given,
                               Layout *layout) {
    const Tensor *tensor = tensor_of(context, number);
    const char *name = name_of(context, number);
    if (shape->rank != tensor->rank)
        return invalid("'%s' has %" PRId64 " axes, not %d", name, tensor->rank, shape->rank);
    *layout = (Layout){shape, *shape, tensor->element_bytes, .corner_bytes = dense_bytes(shape, tensor->element_bytes)};
    bool fits = layout->corner_bytes >= 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (tensor->capacity[axis] != NONE) layout->whole.sizes[axis] = tensor->capacity[axis];
        fits &= shape->sizes[axis] <= layout->whole.sizes[axis];
        fits &= tensor->shape[axis] < 0 || shape->sizes[axis] == tensor->shape[axis];
    }
    layout->whole_bytes = dense_bytes(&layout->whole, tensor->element_bytes);
    if (!fits || layout->whole_bytes < 0 || layout->whole_bytes > tensor->max_bytes)
        return invalid("No profile allows that shape for the state '%s'", name);
    if (given < (size_t)layout->corner_bytes)
        return invalid("The state '%s' takes %" PRId64 " bytes, but %zu were given", name, layout->corner_bytes, given);
    return HOTROUTE_OK;
}

/* Copies each row between the dense array and the corner of the whole one. */
static void copy_corner(const Layout *layout, char *dense, char *whole, bool to_whole) {
    int last = layout->corner->rank - 1;
    Word row_bytes = layout->element_bytes * (last < 0 ? 1 : layout->corner->sizes[last]);
    for (Word row = 0; row * row_bytes < layout->corner_bytes; row++) {
        Word offset = 0, stride = layout->element_bytes, rest = row;
        for (int axis = last - 1; axis >= 0; rest /= layout->corner->sizes[axis--])
            offset += rest % layout->corner->sizes[axis] * (stride *= layout->whole.sizes[axis + 1]);
        char *in_dense = dense + row * row_bytes, *in_whole = whole + offset;
        memcpy(to_whole ? in_whole : in_dense, to_whole ? in_dense : in_whole, (size_t)row_bytes);
    }
}

static hotroute_status transfer(hotroute_context *context, Word number, const Layout *layout, void *data, bool to_gpu) {
    size_t bytes = (size_t)layout->whole_bytes;
    char *whole = calloc(bytes + 1, 1), *own = context->bindings[number].own;
    if (!whole) return no_memory();
    if (to_gpu) copy_corner(layout, data, whole, true);
    CUresult result =
        bytes ? cuda.cuMemcpyAsync(to_gpu ? own : whole, to_gpu ? whole : own, bytes, context->stream) : 0;
    result = result ?: cuda.cuStreamSynchronize(context->stream);
    if (!result && !to_gpu) copy_corner(layout, data, whole, false);
    free(whole);
    return cuda_check(result, "copy the state");
}

static hotroute_status read_state(hotroute_context *context, Word number, void *data, size_t bytes) {
    Layout layout;
    TRY(collect_faults(context));
    if (context->bindings[number].is_spoilt) return spoilt();
    TRY(lay_out(context, number, &context->bindings[number].shape, data ? bytes : 0, &layout));
    return transfer(context, number, &layout, data, false);
}

static hotroute_status write_state(hotroute_context *context, Word number, const hotroute_shape *shape,
                                   const void *data, size_t bytes) {
    Layout layout;
    TRY(lay_out(context, number, shape, data ? bytes : 0, &layout));
    TRY(collect_faults(context));
    TRY(clear(context, number));
    TRY(transfer(context, number, &layout, (void *)data, true));
    Binding *binding = &context->bindings[number];
    binding->shape = *shape, binding->has_shape = true, binding->is_spoilt = false;
    return HOTROUTE_OK;
}

static hotroute_status require_state(const hotroute_context *context, int number) {
    const Tensor *tensor;
    TRY(engine_tensor(context->engine, number, &tensor));
    return tensor->role == HOTROUTE_STATE ? HOTROUTE_OK : invalid("'%s' is not state", name_of(context, number));
}

hotroute_status hotroute_reset_state(hotroute_context *context) {
    REQUIRE(context);
    return IN_CONTEXT(context, reset_state(context));
}

hotroute_status hotroute_read_state(hotroute_context *context, int tensor, void *data, size_t bytes) {
    REQUIRE(context);
    TRY(require_state(context, tensor));
    return IN_CONTEXT(context, read_state(context, tensor, data, bytes));
}

hotroute_status hotroute_write_state(hotroute_context *context, int tensor, const hotroute_shape *shape,
                                     const void *data, size_t bytes) {
    REQUIRE(context);
    REQUIRE(shape);
    TRY(require_state(context, tensor));
    return IN_CONTEXT(context, write_state(context, tensor, shape, data, bytes));
}
