/* From the inputs' shapes to a program, and the values of its sizes. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "context.h"
#include "sizes.h"

/* An input's axis or element is a constant or a symbol. `place` is "axis" or "element". */
static hotroute_status bind_size(hotroute_context *context, const Program *program, Word tensor, Range list,
                                 Word position, Word given, const char *place) {
    const Node *node = &program->nodes.rows[program->lists.rows[list.start + position]];
    const char *name = name_of(context, tensor);
    if (node->op != OP_SYMBOL) {
        if (given == node->left) return HOTROUTE_OK;
        if (list.start != program->shapes.rows[tensor].axes.start &&
            tensor_of(context, tensor)->type == HOTROUTE_FLOAT32)
            return invalid("Input '%s' decides a shape, and its element %" PRId64 " is not the profile's", name,
                           position);
        return invalid("The %s %" PRId64 " of '%s' is %" PRId64 ", but must be %" PRId64, place, position, name, given,
                       node->left);
    }
    const Symbol *symbol = &program->symbols.rows[node->left];
    Word low = symbol->bounds[HOTROUTE_MIN], high = symbol->bounds[HOTROUTE_MAX];
    if (given < low || given > high) {
        if (list.start != program->shapes.rows[tensor].axes.start &&
            tensor_of(context, tensor)->type == HOTROUTE_FLOAT32)
            return invalid("Input '%s' decides a shape, and its element %" PRId64 " is outside the profile", name,
                           position);
        return invalid("The %s %" PRId64 " of '%s' is %" PRId64 ", but must be in the range %" PRId64 " to %" PRId64
                       "; build with a profile that covers it",
                       place, position, name, given, low, high);
    }
    int setter = context->setters[node->left];
    if (setter != NONE && context->symbols[node->left] != given)
        return invalid("The %s %" PRId64 " of '%s' is %" PRId64
                       ", but the model calls it %s, which '%s' makes %" PRId64,
                       place, position, name, given, text_of(context->engine, symbol->name), name_of(context, setter),
                       context->symbols[node->left]);
    context->setters[node->left] = (int)tensor, context->symbols[node->left] = given;
    return HOTROUTE_OK;
}

static hotroute_status bind_shape(hotroute_context *context, const Program *program, Word tensor,
                                  const hotroute_shape *shape) {
    Range axes = program->shapes.rows[tensor].axes;
    for (Word axis = 0; axis < axes.count; axis++)
        TRY(bind_size(context, program, tensor, axes, axis, shape->sizes[axis], "axis"));
    return HOTROUTE_OK;
}

static hotroute_status bind_values(hotroute_context *context, const Program *program, Word tensor) {
    const Binding *binding = &context->bindings[tensor];
    Range list = program->shapes.rows[tensor].values;
    Word type = tensor_of(context, tensor)->type;
    if (list.count && list.count * tensor_of(context, tensor)->element_bytes != binding->bytes)
        return damaged("an input does not have a value for each element");
    for (Word k = 0; k < list.count; k++) {
        Word given = type == HOTROUTE_INT64     ? ((const int64_t *)binding->values)[k]
                     : type == HOTROUTE_FLOAT32 ? ordinal_of(((const uint32_t *)binding->values)[k])
                                                : ((const int32_t *)binding->values)[k];
        TRY(bind_size(context, program, tensor, list, k, given, "element"));
    }
    return HOTROUTE_OK;
}

static hotroute_shape shape_at(const hotroute_context *context, const Program *program, Range list) {
    hotroute_shape shape = {.rank = (int32_t)list.count};
    for (int axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = listed(program, context->values, list, axis);
    return shape;
}

static hotroute_status broken(const hotroute_context *context, const Program *program, const Guard *guard) {
    char given[MESSAGE_BYTES / 2] = "";
    size_t used = 0;
    for (Word number = 0; number < program->symbols.count && used < sizeof given; number++)
        used +=
            (size_t)snprintf(given + used, sizeof given - used, "%s%s = %" PRId64, number ? ", " : "",
                             text_of(context->engine, program->symbols.rows[number].name), context->symbols[number]);
    return invalid("The model does not work with %s: %s", given, text_of(context->engine, guard->reason));
}

static hotroute_status try_program(hotroute_context *context, const Program *program) {
    for (Word number = 0; number < program->symbols.count; number++)
        context->setters[number] = NONE, context->symbols[number] = program->symbols.rows[number].bounds[HOTROUTE_MIN];
    bool evaluated = false;
    for (Word tensor = 0; tensor < context->engine->tensor_count; tensor++) {
        const Binding *binding = &context->bindings[tensor];
        hotroute_shape shape = binding->shape;
        if (tensor_of(context, tensor)->role == HOTROUTE_OUTPUT) continue;
        if (!binding->has_shape) { /* State after a reset. The inputs come first, so their symbols are set. */
            if (!evaluated) TRY(evaluate(program, context->symbols, context->values));
            shape = shape_at(context, program, program->shapes.rows[tensor].initial), evaluated = true;
        }
        TRY(bind_shape(context, program, tensor, &shape));
        TRY(bind_values(context, program, tensor));
    }
    TRY(evaluate(program, context->symbols, context->values));
    EACH(guard, program->guards) {
        Word value = context->values[guard->value];
        if (value < 0 || (value && !guard->at_least)) return broken(context, program, guard);
    }
    return HOTROUTE_OK;
}

static hotroute_status select_program(hotroute_context *context, const Program **chosen) {
    const Form *form = &context->engine->form;
    char reasons[MESSAGE_BYTES];
    size_t used = 0;
    EACH(program, form->programs) {
        hotroute_status status = try_program(context, *chosen = program);
        if (status != HOTROUTE_INVALID_ARGUMENT || form->programs.count == 1) return status;
        if (used < sizeof reasons)
            used += (size_t)snprintf(reasons + used, sizeof reasons - used, "\n  %s", hotroute_error_message());
    }
    if (form->header->profiles == 1) return HOTROUTE_INVALID_ARGUMENT; /* Its general form has the last word. */
    return invalid("No profile of this engine takes these inputs:%s", reasons);
}

static hotroute_status read_values(hotroute_context *context, Word tensor, void *stream) {
    Binding *binding = &context->bindings[tensor];
    Word bytes = binding->bytes = dense_bytes(&binding->shape, tensor_of(context, tensor)->element_bytes);
    if (bytes < 0 || bytes > tensor_of(context, tensor)->max_bytes)
        return invalid("Input '%s' is larger than any profile allows", name_of(context, tensor));
    if (!bytes) return HOTROUTE_OK;
    if (!binding->address || binding->room < (size_t)bytes)
        return invalid("Input '%s' decides shapes; bind %" PRId64 " bytes to it first", name_of(context, tensor),
                       bytes);
    free(binding->values);
    if (!(binding->values = malloc((size_t)bytes))) return no_memory();
    TRY(find_memory(context, tensor, &binding->is_on_host));
    if (binding->is_on_host) return memcpy(binding->values, binding->address, (size_t)bytes), HOTROUTE_OK;
    CU(cuStreamWaitEvent(stream, context->finished, 0), "order two streams");
    CU(cuMemcpyAsync(binding->values, binding->address, (size_t)bytes, stream), "read an input that decides shapes");
    return cuda_check(cuda.cuStreamSynchronize(stream), "read an input that decides shapes");
}

/* Values may change in place between runs, so shapes that depend on them are worked out every time. */
hotroute_status resolve_shapes(hotroute_context *context, void *stream) {
    if (context->program && !context->has_deciding) return HOTROUTE_OK;
    context->program = NULL, context->current = NULL;
    const Form *form = &context->engine->form;
    for (Word tensor = 0; tensor < form->tensors.count && tensor_of(context, tensor)->role == HOTROUTE_INPUT;
         tensor++) {
        if (!context->bindings[tensor].has_shape)
            return invalid("Input '%s' has an axis that varies; set its shape first", name_of(context, tensor));
        if (tensor_of(context, tensor)->decides) TRY(read_values(context, tensor, stream));
    }
    const Program *program = NULL;
    TRY(select_program(context, &program));
    EACH(tensor, form->tensors) {
        Word number = tensor - form->tensors.rows;
        Binding *binding = &context->bindings[number];
        hotroute_shape shape = shape_at(context, program, program->shapes.rows[number].axes);
        if (tensor->role == HOTROUTE_OUTPUT) binding->shape = shape;
        binding->bytes = dense_bytes(&shape, tensor->element_bytes);
        if (binding->bytes < 0 || binding->bytes > tensor->max_bytes)
            return invalid("At these inputs '%s' has a size that the plan does not allow", name_of(context, number));
    }
    context->program = program;
    return HOTROUTE_OK;
}
