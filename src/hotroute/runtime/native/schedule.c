#include "schedule.h"

#include <stdlib.h>

#include "graph.h"
#include "sizes.h"

enum { GRAPH_ATTEMPTS = 16, LAST_DRIVER_WITH_MAP_BUG = 13010, SMALL_MAP_BYTES = 128 << 10 };

static const CUlaunchAttribute DEPENDENT = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};

#define LIST(type, name, range)     \
    type name[MOST_MAP_AXES] = {0}; \
    for (Word axis = 0; axis < (range).count; axis++) name[axis] = (type)listed(program, values, range, axis)

static hotroute_status encode(const hotroute_engine *engine, const Program *program, const Map *map, const Word *values,
                              void *const *bases, CUtensorMap *out) {
    LIST(uint64_t, shape, map->shape);
    LIST(uint64_t, pitches, map->pitches);
    LIST(uint32_t, box, map->box);
    LIST(uint32_t, steps, map->steps);
    LIST(int, lower, map->lower);
    LIST(int, upper, map->upper);
#define TENSOR out, (int)map->type, (uint32_t)map->shape.count, located(bases, map->address), shape, pitches
#define OPTIONS                                                                                  \
    steps, CU_TENSOR_MAP_INTERLEAVE_NONE, (int)map->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, \
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
    CUresult result = map->is_im2col ? cuda.cuTensorMapEncodeIm2col(TENSOR, lower, upper, box[0], box[1], OPTIONS)
                                     : cuda.cuTensorMapEncodeTiled(TENSOR, box, OPTIONS);
    TRY(cuda_check(result, "describe a tensor for TMA"));
    /* These drivers set a bit that is wrong for small tensors. Triton and CUTLASS clear it too. */
    if (values[map->span] < SMALL_MAP_BYTES && engine->driver_version <= LAST_DRIVER_WITH_MAP_BUG)
        out->opaque[1] &= ~(UINT64_C(1) << 21);
    return HOTROUTE_OK;
}

static hotroute_status too_large(Word size) {
    return invalid("The size %" PRId64 " does not fit a kernel's 32-bit argument; use smaller inputs", size);
}

static hotroute_status pack(Schedule *schedule, const hotroute_engine *engine, Range range, const Word *values,
                            void *const *bases) {
    const Program *program = schedule->program;
    for (Word number = range.start; number < range.start + range.count; number++) {
        const Argument *argument = &program->arguments.rows[number];
        Word value = values[argument->value];
        if (argument->bytes == 4 && value != (int32_t)value) return too_large(value);
        schedule->words[number] = (Word)((uintptr_t)located(bases, argument->address) + (uint64_t)value);
        schedule->parameters[number] = &schedule->words[number];
        if (argument->map == NONE) continue;
        schedule->parameters[number] = &schedule->maps[argument->map];
        TRY(encode(engine, program, &program->maps.rows[argument->map], values, bases, schedule->parameters[number]));
    }
    return HOTROUTE_OK;
}

static hotroute_status prepare(Schedule *schedule, const hotroute_engine *engine, const Word *values,
                               void *const *bases) {
    const Program *program = schedule->program;
    size_t arguments = (size_t)program->arguments.count + 1;
    schedule->calls = calloc((size_t)program->steps.count + 1, sizeof(Call));
    schedule->parameters = calloc(arguments, sizeof(void *));
    schedule->words = calloc(arguments, sizeof(Word));
    schedule->maps = aligned_alloc(_Alignof(CUtensorMap), ((size_t)program->maps.count + 1) * sizeof(CUtensorMap));
    if (!schedule->calls || !schedule->parameters || !schedule->words || !schedule->maps) return no_memory();
    EACH(step, program->steps) {
        Call *call = &schedule->calls[step - program->steps.rows];
        Word x = values[step->grid[0]], y = values[step->grid[1]], z = values[step->grid[2]];
        if (x <= 0 || y <= 0 || z <= 0) continue;
        if (step->gemm != NONE) {
            Word version = engine->form.header->cublaslt_version;
            TRY(matmul_create(engine->cublaslt, version, &program->gemms.rows[step->gemm], values, bases,
                              &call->matmul));
            continue;
        }
        if ((x | y | z) > INT32_MAX) return too_large(x > INT32_MAX ? x : y > INT32_MAX ? y : z);
        TRY(pack(schedule, engine, step->arguments, values, bases));
        const Binary *binary = &engine->form.kernels.rows[step->kernel];
        call->function = engine->kernels[step->kernel].function;
        call->parameters = schedule->parameters + step->arguments.start;
        call->config = (CUlaunchConfig){
            (unsigned)x,
            (unsigned)y,
            (unsigned)z,
            (unsigned)binary->threads,
            1,
            1,
            (unsigned)binary->shared,
            .attrs = step->dependent ? &DEPENDENT : NULL,
            .numAttrs = step->dependent != 0,
        };
    }
    return HOTROUTE_OK;
}

hotroute_status schedule_create(const hotroute_engine *engine, const Program *program, const Word *values,
                                void *const *bases, Schedule **out) {
    Schedule *schedule = calloc(1, sizeof *schedule);
    if (!schedule) return no_memory();
    schedule->program = program;
    hotroute_status status = prepare(schedule, engine, values, bases);
    if (status) schedule_destroy(schedule);
    else *out = schedule;
    return status;
}

/* The driver lets a graph that is running finish. */
void schedule_destroy(Schedule *schedule) {
    if (!schedule) return;
    if (schedule->graph) cuda.cuGraphExecDestroy(schedule->graph);
    for (Word step = 0; schedule->calls && step < schedule->program->steps.count; step++)
        matmul_destroy(schedule->calls[step].matmul);
    free(schedule->calls), free(schedule->parameters), free(schedule->words), free(schedule->maps);
    free(schedule);
}

hotroute_status call_enqueue(const Call *call, void *stream) {
    if (!call->function) return call->matmul ? matmul_enqueue(call->matmul, stream) : HOTROUTE_OK;
    CUlaunchConfig config = call->config;
    config.hStream = stream;
    return cuda_check(cuda.cuLaunchKernelEx(&config, call->function, call->parameters, NULL), "launch a kernel");
}

hotroute_status schedule_launch_steps(const Schedule *schedule, void *stream) {
    for (Word step = 0; step < schedule->program->steps.count; step++)
        TRY(call_enqueue(&schedule->calls[step], stream));
    return HOTROUTE_OK;
}

/* Another thread can spoil a capture. The steps are then launched one by one, which reports any error of their own,
   and the next run tries again. */
hotroute_status schedule_enqueue(Schedule *schedule, void *stream) {
    if (!schedule->graph && schedule->used && schedule->attempts < GRAPH_ATTEMPTS) {
        schedule->attempts++;
        schedule->graph = graph_instantiate(schedule);
    }
    schedule->used = true;
    if (!schedule->graph) return schedule_launch_steps(schedule, stream);
    return cuda_check(cuda.cuGraphLaunch(schedule->graph, stream), "launch a CUDA graph");
}
