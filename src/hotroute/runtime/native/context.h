/* A context, as the files that implement it see it. Their functions need its lock held, and its GPU current. */

#ifndef HOTROUTE_CONTEXT_H
#define HOTROUTE_CONTEXT_H

#include <pthread.h>

#include "schedule.h"

enum { SCHEDULES_KEPT = 64 };

/* What a context knows of one tensor. */
typedef struct {
    hotroute_shape shape;
    bool has_shape; /* An input's has been given. State's is not that of a reset, which depends on the next inputs. */
    Word bytes;     /* At that shape. */
    bool is_copied, is_on_host;
    void *address;
    size_t room;
    void *own;      /* Where state is. An input or output has some only if it has to be copied. */
    void *values;   /* On the host, of an input that decides shapes. */
    bool is_spoilt; /* This state comes from a run that failed. */
} Binding;

/* A schedule's key is its program, the symbols that its calls hold, and the address of each tensor. */
typedef struct {
    uint64_t hash, last_use;
    Word *key;
    Schedule *schedule;
} Kept;

struct hotroute_context {
    pthread_mutex_t lock;
    hotroute_engine *engine;
    Binding *bindings;
    void **bases;
    void *arenas[2]; /* For the profiles, and for the general programs once one has run. */
    bool has_state, has_deciding;

    const Program *program; /* Null if shapes have changed since `symbols` and `values` were worked out. */
    Word *symbols, *values;
    int *setters; /* For each symbol, the tensor that set it, or NONE. */

    Schedule *current; /* Null if shapes or addresses have changed since. */
    bool has_copies;
    Kept kept[SCHEDULES_KEPT];
    Word *key;
    size_t key_words;
    uint64_t uses;

    void *stream, *finished;        /* Its own stream, and an event after its last run. */
    unsigned long long last_stream; /* The id of that run's stream. */
    Word *lengths;                  /* Those that are on the device. */
    const char *fault;              /* One that has been read from the flags, and not yet reported. */
};

/* Evaluates a hotroute_status with the lock held and the GPU current. */
#define IN_CONTEXT(context, call)                                             \
    ({                                                                        \
        pthread_mutex_lock(&(context)->lock);                                 \
        hotroute_status result_ = ON_DEVICE((context)->engine->device, call); \
        pthread_mutex_unlock(&(context)->lock);                               \
        result_;                                                              \
    })

static inline const Tensor *tensor_of(const hotroute_context *context, Word number) {
    return &context->engine->form.tensors.rows[number];
}

static inline const char *name_of(const hotroute_context *context, Word number) {
    return text_of(context->engine, tensor_of(context, number)->name);
}

/* shapes.c: chooses the program, and gives every tensor its shape. Values on the GPU are read after `stream`. */
hotroute_status resolve_shapes(hotroute_context *context, void *stream);

/* placement.c: sets `current`. */
hotroute_status resolve_schedule(hotroute_context *context);
hotroute_status find_memory(const hotroute_context *context, Word tensor, bool *is_on_host);

/* context.c: waits for the runs, and keeps their first fault. */
hotroute_status collect_faults(hotroute_context *context);

/* state.c */
hotroute_status reset_state(hotroute_context *context);
hotroute_status require_sound_state(const hotroute_context *context);
void advance_state(hotroute_context *context);
void spoil_state(hotroute_context *context);

#endif
