#include "native_node.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "../runtime/native/engine.h"
#include "session.h"

#define IDENTITY " plan_identity=" /* In a node's notes. */

enum { ATTRIBUTE_INT = 1, ATTRIBUTE_STRING = 5 };

#define ORT_TRY(call)                  \
    do {                               \
        Status failure_ = (call);      \
        if (failure_) return failure_; \
    } while (0)

typedef struct {
    int number;
    hotroute_tensor tensor;
    void *staged; /* GPU memory, if ONNX Runtime's is on the host. */
    void *data;   /* ONNX Runtime's, in this run. */
    size_t bytes;
} Port;

struct NativeNode {
    pthread_mutex_t lock;
    hotroute_engine *engine;
    hotroute_context *context;
    Stream *stream;
    bool on_host; /* The stream is then its own. */
    Port *ports;  /* The node's inputs, and then its outputs. */
    size_t inputs, outputs;
};

static Status checked(hotroute_status status) { return status ? failure(hotroute_error_message()) : NULL; }

/* Its bytes and a zero, which the caller frees. Null if it is absent, or of another type. */
static char *read_attribute(void *node, const char *name, int type, size_t *bytes) {
    void *attribute = NULL;
    char *value = NULL;
    *bytes = 0;
    ort.ReleaseStatus(ort.Node_GetAttributeByName(node, name, &attribute));
    if (!attribute) return NULL;
    ort.ReleaseStatus(ort.ReadOpAttr(attribute, type, NULL, 0, bytes));
    if (!(value = calloc(*bytes + 1, 1))) return NULL;
    Status status = ort.ReadOpAttr(attribute, type, value, *bytes, bytes);
    ort.ReleaseStatus(status);
    return status ? free(value), NULL : value;
}

/* Any other plan that has taken the place of the node's is refused. */
static hotroute_status load_beside(NativeNode *self, const char *model, const char *name, const char *notes) {
    const char *slash = strrchr(model, '/'), *noted = notes ? strstr(notes, IDENTITY) : NULL;
    char path[PATH_MAX];
    struct stat facts;
    if (!noted) return invalid("Its EPContext node is from an earlier hotroute; write it again with --ep-context");
    if (!*model) return invalid("The model was loaded from memory, and its plan is a file; load the model by its path");
    int length = snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - model) : 0, model, name);
    if (strchr(name, '/') || length >= PATH_MAX || (!lstat(path, &facts) && S_ISLNK(facts.st_mode)))
        return invalid("Its plan, %s, is not a plain file beside the model; put it there", name);
    Archive archive;
    hotroute_status status = archive_open_file(&archive, path);
    if (!status && archive_identity(&archive) != strtoul(noted + strlen(IDENTITY), NULL, 16))
        status = invalid("%s is not the plan that the model was written with; put that one back", path);
    status = status ?: engine_load(&archive, self->stream->gpu->ordinal, &self->engine);
    archive_close(&archive);
    return status;
}

static Status load(NativeNode *self, void *graph) {
    size_t count, bytes, unused;
    void *node;
    const char *type = "", *model;
    ORT_TRY(ort.Graph_GetNumNodes(graph, &count));
    if (count == 1) ORT_TRY(ort.Graph_GetNodes(graph, &node, 1) ?: ort.Node_GetOperatorType(node, &type));
    if (strcmp(type, "EPContext")) return failure("It is not one EPContext node; make one with --ep-context");
    ORT_TRY(ort.Graph_GetModelPath(graph, &model));
    char *source = read_attribute(node, "source", ATTRIBUTE_STRING, &unused);
    char *notes = read_attribute(node, "notes", ATTRIBUTE_STRING, &unused);
    char *embedded = read_attribute(node, "embed_mode", ATTRIBUTE_INT, &unused);
    char *payload = read_attribute(node, "ep_cache_context", ATTRIBUTE_STRING, &bytes);
    hotroute_status status;
    if (!source || !payload || strcmp(source, HOST_PROVIDER)) status = invalid("Its EPContext node is not Hotroute's");
    else if (embedded && !*embedded) status = load_beside(self, model, payload, notes);
    else status = hotroute_load_memory(payload, bytes, self->stream->gpu->ordinal, &self->engine);
    free(source), free(notes), free(embedded), free(payload);
    ORT_TRY(checked(status));
    EACH(tensor, self->engine->form.tensors)
        if (tensor->role == HOTROUTE_STATE) return failure("Its plan has state; run it with libhotroute itself");
    return checked(hotroute_context_create(self->engine, &self->context));
}

Status native_node_open(void *graph, Stream *stream, NativeNode **out) {
    if (!find_gpu(0)) return failure("There is no GPU");
    NativeNode *self = malloc(sizeof *self);
    if (!self) return out_of_memory();
    *self = (NativeNode){PTHREAD_MUTEX_INITIALIZER, .stream = stream, .on_host = !stream};
    Status status = (stream ? NULL : stream_open(find_gpu(0), NULL, false, &self->stream)) ?: load(self, graph);
    if (status) native_node_close(self);
    else *out = self;
    return status;
}

static Status connect_ports(NativeNode *self, void **values) {
    for (size_t index = 0; index < self->inputs + self->outputs; index++) {
        Port *port = &self->ports[index];
        const char *name;
        ORT_TRY(ort.GetValueInfoName(values[index], &name));
        ORT_TRY(checked(hotroute_find_tensor(self->engine, name, &port->number)));
        hotroute_describe_tensor(self->engine, port->number, &port->tensor);
        if (port->tensor.role != (index < self->inputs ? HOTROUTE_INPUT : HOTROUTE_OUTPUT))
            return checked(invalid("The model and its plan disagree on whether '%s' is an input", name));
        if (self->on_host && !port->tensor.decides_shapes)
            ORT_TRY(checked(ON_DEVICE(self->engine->device, allocate(&port->staged, (Word)port->tensor.max_bytes))));
    }
    return NULL;
}

Status native_node_connect(NativeNode *self, void *fused) {
    ORT_TRY(ort.Node_GetNumInputs(fused, &self->inputs) ?: ort.Node_GetNumOutputs(fused, &self->outputs));
    size_t count = self->inputs + self->outputs;
    if (count != (size_t)hotroute_tensor_count(self->engine))
        return failure("The model and its plan have other inputs or outputs; write the EPContext model again");
    void **values = calloc(count + 1, sizeof *values);
    if (!values || !(self->ports = calloc(count + 1, sizeof(Port)))) return free(values), out_of_memory();
    Status status = self->inputs ? ort.Node_GetInputs(fused, values, self->inputs) : NULL;
    status = status ?: ort.Node_GetOutputs(fused, values + self->inputs, self->outputs) ?: connect_ports(self, values);
    free(values);
    return status;
}

static Status bind_port(NativeNode *self, Port *port, void *value) {
    void *info;
    int type;
    ORT_TRY(ort.GetTensorTypeAndShape(value, &info));
    Status status = ort.GetTensorElementType(info, &type);
    ort.ReleaseTensorTypeAndShapeInfo(info);
    ORT_TRY(status ?: ort.GetTensorSizeInBytes(value, &port->bytes));
    if (type != (int)port->tensor.type)
        return checked(invalid("The model and its plan give '%s' different types", port->tensor.name));
    size_t room = port->staged ? port->tensor.max_bytes : port->bytes;
    return checked(hotroute_bind(self->context, port->number, port->staged ?: port->data, room));
}

static Status bind_ports(NativeNode *self, void *kernel_context) {
    void *value;
    for (size_t index = 0, rank; index < self->inputs; index++) {
        Port *port = &self->ports[index];
        int64_t sizes[MOST_AXES] = {0};
        ORT_TRY(find_input(kernel_context, index, &value, &port->data, sizes, &rank));
        hotroute_shape shape = {.rank = (int32_t)rank};
        memcpy(shape.sizes, sizes, sizeof shape.sizes);
        ORT_TRY(checked(hotroute_set_shape(self->context, port->number, &shape)) ?: bind_port(self, port, value));
        if (port->tensor.decides_shapes && !self->on_host) ORT_TRY(stream_synchronize(self->stream));
    }
    for (size_t index = 0; index < self->outputs; index++) {
        Port *port = &self->ports[self->inputs + index];
        hotroute_shape shape;
        ORT_TRY(checked(hotroute_get_shape(self->context, port->number, &shape)));
        ORT_TRY(ort.KernelContext_GetOutput(kernel_context, index, shape.sizes, (size_t)shape.rank, &value));
        ORT_TRY(ort.GetTensorMutableData(value, &port->data) ?: bind_port(self, port, value));
    }
    return NULL;
}

/* The shapes have been checked by now, so the staged memory holds them. */
static hotroute_status enqueue(NativeNode *self) {
    void *stream = self->stream->handle;
    const Port *outputs = self->ports + self->inputs, *port = self->ports;
    for (; port < outputs; port++)
        if (port->staged && port->bytes)
            CU(cuMemcpyAsync(port->staged, port->data, port->bytes, stream), "copy to the GPU");
    TRY(hotroute_enqueue(self->context, stream));
    for (; port < outputs + self->outputs; port++)
        if (port->staged && port->bytes)
            CU(cuMemcpyAsync(port->data, port->staged, port->bytes, stream), "copy from the GPU");
    return HOTROUTE_OK;
}

static Status run(NativeNode *self, void *kernel_context) {
    ORT_TRY(bind_ports(self, kernel_context));
    Status status = checked(ON_DEVICE(self->engine->device, enqueue(self)));
    if (!self->on_host && !self->engine->form.header->bytes[BASE_FAULTS]) return status;
    Status waited = stream_synchronize(self->stream) ?: checked(hotroute_check(self->context, 1));
    return status ? ort.ReleaseStatus(waited), status : waited;
}

Status native_node_run(NativeNode *self, void *kernel_context) {
    pthread_mutex_lock(&self->lock);
    Status status = run(self, kernel_context);
    pthread_mutex_unlock(&self->lock);
    return status;
}

void native_node_close(NativeNode *self) {
    if (!self) return;
    hotroute_context_destroy(self->context);
    for (size_t index = 0; self->ports && index < self->inputs + self->outputs; index++)
        if (self->ports[index].staged) ON_GPU(self->stream->gpu, cuda.cuMemFree(self->ports[index].staged));
    if (self->on_host && self->stream) stream_close(self->stream);
    hotroute_engine_destroy(self->engine);
    free(self->ports);
    free(self);
}
