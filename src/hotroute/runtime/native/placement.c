/* From the addresses that are bound to a schedule. Those of the most recent shapes and addresses are kept. */

#include <stdlib.h>
#include <string.h>

#include "context.h"

enum { KERNEL_ALIGNMENT = 16 };

/* A kernel that is given any other memory ends CUDA for the whole process. */
hotroute_status find_memory(const hotroute_context *context, Word tensor, bool *is_on_host) {
    int device;
    CUresult result =
        cuda.cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, context->bindings[tensor].address);
    *is_on_host = result == CUDA_ERROR_INVALID_VALUE;
    if (!*is_on_host) TRY(cuda_check(result, "find the GPU of an address"));
    if (*is_on_host ? tensor_of(context, tensor)->decides : device == context->engine->device) return HOTROUTE_OK;
    return invalid("The memory bound to '%s' is not on this engine's GPU; move it there", name_of(context, tensor));
}

/* Kernels assume that nothing else lies where they write. An output that starts where an input does is written
   elsewhere, and copied there after the last step. Inputs come before outputs, and may share memory. */
static hotroute_status keep_apart(hotroute_context *context, Word output) {
    Binding *binding = &context->bindings[output];
    uintptr_t start = (uintptr_t)binding->address;
    for (Word other = 0; other < output; other++) {
        uintptr_t other_start = (uintptr_t)context->bindings[other].address;
        Word other_bytes = context->bindings[other].bytes;
        if (!other_bytes || (start < other_start ? other_start - start >= (uintptr_t)binding->bytes
                                                 : start - other_start >= (uintptr_t)other_bytes))
            continue;
        if (start != other_start || tensor_of(context, other)->role != HOTROUTE_INPUT)
            return invalid("The memory bound to output '%s' overlaps that of '%s'; give each its own",
                           name_of(context, output), name_of(context, other));
        binding->is_copied = true;
    }
    return HOTROUTE_OK;
}

static hotroute_status place(hotroute_context *context, Word number) {
    const Tensor *tensor = tensor_of(context, number);
    Binding *binding = &context->bindings[number];
    void **base = &context->bases[BASE_TENSORS + number];
    binding->is_copied = false;
    if (tensor->role >= HOTROUTE_STATE) return *base = binding->own, HOTROUTE_OK;
    if (!binding->bytes) return *base = context->arenas[0], HOTROUTE_OK;
    if (!binding->address) return invalid("'%s' has no memory; bind some first", name_of(context, number));
    if (binding->room < (size_t)binding->bytes)
        return invalid("'%s' takes %" PRId64 " bytes at these shapes, but %zu are bound to it",
                       name_of(context, number), binding->bytes, binding->room);
    binding->is_copied = (uintptr_t)binding->address % KERNEL_ALIGNMENT || binding->is_on_host;
    if (tensor->role == HOTROUTE_OUTPUT) TRY(keep_apart(context, number));
    if (binding->is_copied) {
        bool is_on_host;
        TRY(find_memory(context, number, &is_on_host));
        if (!binding->own) TRY(allocate(&binding->own, tensor->max_bytes));
        context->has_copies = true;
    }
    *base = binding->is_copied ? binding->own : binding->address;
    return HOTROUTE_OK;
}

static uint64_t make_key(hotroute_context *context) {
    const Program *program = context->program;
    const Form *form = &context->engine->form;
    Word *word = memset(context->key, 0, context->key_words * sizeof(Word));
    *word++ = program - form->programs.rows;
    for (Word tensor = 0; tensor < form->tensors.count; tensor++) *word++ = (Word)context->bases[BASE_TENSORS + tensor];
    EACH(symbol, program->symbols) *word++ = symbol->in_calls ? context->symbols[symbol - program->symbols.rows] : 0;
    uint64_t hash = 0;
    while (word > context->key) hash = (hash ^ (uint64_t)*--word) * 0x100000001B3;
    return hash;
}

hotroute_status resolve_schedule(hotroute_context *context) {
    if (context->current) return HOTROUTE_OK;
    const Form *form = &context->engine->form;
    bool is_general = context->program - form->programs.rows >= form->header->profiles;
    if (!context->arenas[is_general]) TRY(allocate(&context->arenas[is_general], form->header->bytes[BASE_ARENA]));
    context->bases[BASE_ARENA] = context->arenas[is_general];
    context->has_copies = false;
    for (Word tensor = 0; tensor < form->tensors.count; tensor++) TRY(place(context, tensor));

    uint64_t hash = make_key(context);
    size_t key_bytes = context->key_words * sizeof(Word);
    Kept *oldest = context->kept;
    for (Kept *kept = context->kept; kept < context->kept + SCHEDULES_KEPT; kept++) {
        if (kept->schedule && kept->hash == hash && !memcmp(kept->key, context->key, key_bytes))
            return kept->last_use = ++context->uses, context->current = kept->schedule, HOTROUTE_OK;
        if (kept->last_use < oldest->last_use) oldest = kept;
    }

    for (Word tensor = 0; tensor < form->tensors.count; tensor++) {
        bool is_on_host;
        if (tensor_of(context, tensor)->role < HOTROUTE_STATE && context->bindings[tensor].bytes)
            TRY(find_memory(context, tensor, &is_on_host));
    }
    if (!oldest->key && !(oldest->key = malloc(key_bytes))) return no_memory();
    TRY(schedule_create(context->engine, context->program, context->values, context->bases, &context->current));
    schedule_destroy(oldest->schedule);
    *oldest = (Kept){hash, ++context->uses, memcpy(oldest->key, context->key, key_bytes), context->current};
    return HOTROUTE_OK;
}
