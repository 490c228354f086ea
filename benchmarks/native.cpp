// The C++ side of `python -m benchmarks.native`:  native PLAN ROUNDS RUNS
// It reads each input from NUMBER.in and its shape from NUMBER.shape, writes each output to NUMBER.out, and prints
// the milliseconds of a load, those of a run, and the microseconds that an enqueue keeps the host busy.

#include <cuda_runtime_api.h>
#include <hotroute/runtime.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(hotroute_status status) {
    if (status) throw std::runtime_error(hotroute_error_message());
}

void check(cudaError_t status) {
    if (status) throw std::runtime_error(cudaGetErrorString(status));
}

double now_ms() {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

void give_input(hotroute_context *context, int number, void *address) {
    hotroute_shape shape{};
    for (std::ifstream sizes(std::to_string(number) + ".shape"); sizes >> shape.sizes[shape.rank];) shape.rank++;
    check(hotroute_set_shape(context, number, &shape));
    std::ostringstream content;
    content << std::ifstream(std::to_string(number) + ".in", std::ios::binary).rdbuf();
    check(cudaMemcpy(address, content.str().data(), content.str().size(), cudaMemcpyHostToDevice));
}

void write_output(hotroute_context *context, int number, size_t bytes, void const *address) {
    hotroute_shape shape;
    check(hotroute_get_shape(context, number, &shape));
    for (int axis = 0; axis < shape.rank; axis++) bytes *= shape.sizes[axis];
    std::string data(bytes, 0);
    check(cudaMemcpy(&data[0], address, bytes, cudaMemcpyDeviceToHost));
    std::ofstream(std::to_string(number) + ".out", std::ios::binary) << data;
}

void measure(char const *plan, int rounds, int runs) {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    hotroute_engine *engine;
    hotroute_context *context;
    double began = now_ms();
    check(hotroute_load_file(plan, HOTROUTE_CURRENT_DEVICE, &engine));
    check(hotroute_context_create(engine, &context));
    double load = now_ms() - began;

    std::vector<hotroute_tensor> tensors(hotroute_tensor_count(engine));
    std::vector<void *> addresses(tensors.size());
    for (size_t number = 0; number < tensors.size(); number++) {
        hotroute_tensor &tensor = tensors[number];
        check(hotroute_describe_tensor(engine, number, &tensor));
        if (tensor.role == HOTROUTE_STATE) continue;
        check(cudaMalloc(&addresses[number], tensor.max_bytes));
        check(hotroute_bind(context, number, addresses[number], tensor.max_bytes));
        if (tensor.role == HOTROUTE_INPUT) give_input(context, number, addresses[number]);
    }
    check(cudaDeviceSynchronize());

    std::vector<double> times, enqueues;
    for (int round = 0; round < rounds; round++) {
        check(hotroute_reset_state(context));
        began = now_ms();
        for (int run = 0; run < runs; run++) check(hotroute_enqueue(context, stream));
        enqueues.push_back((now_ms() - began) / runs * 1e3);
        check(hotroute_check(context, 1));
        times.push_back((now_ms() - began) / runs);
    }
    for (size_t number = 0; number < tensors.size(); number++)
        if (tensors[number].role == HOTROUTE_OUTPUT)
            write_output(context, number, tensors[number].element_bytes, addresses[number]);
    std::cout << load << ' ' << median(times) << ' ' << median(enqueues) << '\n';
    hotroute_context_destroy(context);
    hotroute_engine_destroy(engine);
}

} // namespace

int main(int count, char **words) try {
    if (count != 4) throw std::runtime_error("Usage: native PLAN ROUNDS RUNS");
    measure(words[1], std::stoi(words[2]), std::stoi(words[3]));
    return 0;
} catch (std::exception const &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
