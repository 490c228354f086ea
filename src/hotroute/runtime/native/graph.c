/* A graph of kernels alone is built from nodes, which no other thread can disturb or be disturbed by. A library
   reveals its kernels only to stream capture. */

#include "graph.h"

#include <stdlib.h>

#define DO(call)                     \
    do {                             \
        if (cuda.call) return false; \
    } while (0)

static bool add_nodes(const Schedule *schedule, void *graph, void **nodes) {
    const Program *program = schedule->program;
    EACH(step, program->steps) {
        Word number = step - program->steps.rows;
        const Call *call = &schedule->calls[number];
        const CUlaunchConfig *config = &call->config;
        CUDA_KERNEL_NODE_PARAMS kernel = {
            call->function,
            config->gridDimX,
            config->gridDimY,
            config->gridDimZ,
            config->blockDimX,
            1,
            1,
            config->sharedMemBytes,
            .kernelParams = call->parameters,
        };
        if (call->function) DO(cuGraphAddKernelNode(&nodes[number], graph, NULL, 0, &kernel));
        else DO(cuGraphAddEmptyNode(&nodes[number], graph, NULL, 0));
        for (Word edge = 0; edge < step->edges.count; edge++) {
            Word source = program->edges.rows[step->edges.start + edge];
            CUgraphEdgeData kind = {0};
            if (step->programmatic && call->function && schedule->calls[source].function)
                kind.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                kind.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
            DO(cuGraphAddDependencies(graph, &nodes[source], &nodes[number], &kind, 1));
        }
    }
    return true;
}

/* `events` has one for each step, and one more. The other streams start after the first, which ends after them. */
static bool enqueue_branches(const Schedule *schedule, void *const *streams, void *const *events) {
    const Program *program = schedule->program;
    void *boundary = events[program->steps.count];
    if (boundary) DO(cuEventRecord(boundary, streams[0]));
    for (int other = 1; other < MOST_STREAMS; other++)
        if (streams[other]) DO(cuStreamWaitEvent(streams[other], boundary, 0));
    EACH(step, program->steps) {
        Word number = step - program->steps.rows;
        for (Word edge = 0; edge < step->edges.count; edge++) {
            Word source = program->edges.rows[step->edges.start + edge];
            if (program->steps.rows[source].stream != step->stream)
                DO(cuStreamWaitEvent(streams[step->stream], events[source], 0));
        }
        if (call_enqueue(&schedule->calls[number], streams[step->stream])) return false;
        if (events[number]) DO(cuEventRecord(events[number], streams[step->stream]));
    }
    for (int other = 1; other < MOST_STREAMS; other++) {
        if (!streams[other]) continue;
        DO(cuEventRecord(boundary, streams[other]));
        DO(cuStreamWaitEvent(streams[0], boundary, 0));
    }
    return true;
}

static bool capture(const Schedule *schedule, void **streams, void **events, void **graph) {
    const Program *program = schedule->program;
    DO(cuStreamCreate(&streams[0], CU_STREAM_NON_BLOCKING));
    EACH(step, program->steps) {
        if (!streams[step->stream]) DO(cuStreamCreate(&streams[step->stream], CU_STREAM_NON_BLOCKING));
        if (step->stream && !events[program->steps.count])
            DO(cuEventCreate(&events[program->steps.count], CU_EVENT_DISABLE_TIMING));
        for (Word edge = 0; edge < step->edges.count; edge++) {
            Word source = program->edges.rows[step->edges.start + edge];
            if (program->steps.rows[source].stream != step->stream && !events[source])
                DO(cuEventCreate(&events[source], CU_EVENT_DISABLE_TIMING));
        }
    }
    DO(cuStreamBeginCapture(streams[0], CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    bool enqueued = enqueue_branches(schedule, streams, events);
    DO(cuStreamEndCapture(streams[0], graph));
    return enqueued;
}

void *graph_instantiate(const Schedule *schedule) {
    Word count = schedule->program->steps.count;
    void **handles = calloc((size_t)count + 1, sizeof *handles), *graph = NULL, *instance = NULL;
    if (!handles) return NULL;
    bool has_library = false, built;
    for (Word step = 0; step < count; step++) has_library |= schedule->calls[step].matmul != NULL;
    if (has_library) {
        void *streams[MOST_STREAMS] = {0};
        built = capture(schedule, streams, handles, &graph);
        for (Word event = 0; event <= count; event++)
            if (handles[event]) cuda.cuEventDestroy(handles[event]);
        for (int stream = 0; stream < MOST_STREAMS; stream++)
            if (streams[stream]) cuda.cuStreamDestroy(streams[stream]);
    } else {
        built = !cuda.cuGraphCreate(&graph, 0) && add_nodes(schedule, graph, handles);
    }
    if (!built || cuda.cuGraphInstantiateWithFlags(&instance, graph, 0)) instance = NULL;
    if (graph) cuda.cuGraphDestroy(graph);
    free(handles);
    return instance;
}
