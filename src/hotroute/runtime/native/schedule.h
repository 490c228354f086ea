/* A program at fixed sizes and addresses, ready to enqueue. The GPU's context must be current. */

#ifndef HOTROUTE_SCHEDULE_H
#define HOTROUTE_SCHEDULE_H

#include "engine.h"
#include "gemm.h"

/* A step with neither a function nor a matmul is skipped. */
typedef struct {
    void *function, **parameters;
    CUlaunchConfig config;
    Matmul *matmul;
} Call;

typedef struct {
    const Program *program;
    Call *calls;       /* One for each step. */
    void **parameters; /* One for each argument, which points into `words` or `maps`. */
    Word *words;
    CUtensorMap *maps;
    bool used;
    int attempts; /* To make `graph`. */
    void *graph;
} Schedule;

hotroute_status schedule_create(const hotroute_engine *engine, const Program *program, const Word *values,
                                void *const *bases, Schedule **out);
void schedule_destroy(Schedule *schedule);

/* Launches the steps one by one at first. From the second use they are one graph: making it costs several runs. */
hotroute_status schedule_enqueue(Schedule *schedule, void *stream);
hotroute_status schedule_launch_steps(const Schedule *schedule, void *stream);

hotroute_status call_enqueue(const Call *call, void *stream);

#endif
