// Stands in for CUDA and for the inline PTX of the packed matrix-vector kernel, with one host thread for each of a block's.

#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __align__(bytes)
using std::max, std::min;

thread_local struct { int x; } threadIdx, blockIdx;
extern "C" { alignas(16) char memory[232448]; }
std::deque<std::barrier<>> barriers;  // each warp's, and then the block's
unsigned passed[1024][6];

void __syncthreads() { barriers.back().arrive_and_wait(); }
void __syncwarp() { barriers[threadIdx.x / 32].arrive_and_wait(); }
float __int_as_float(int x) { return std::bit_cast<float>(x); }
float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
unsigned __cvta_generic_to_shared(const void*) { return 0; }
float rsqrtf(float x) { return 1 / sqrtf(x); }

float __shfl_xor_sync(unsigned, float x, int distance) {
    passed[threadIdx.x][0] = __float_as_uint(x);
    __syncwarp();
    x = __uint_as_float(passed[threadIdx.x ^ distance][0]);
    __syncwarp();
    return x;
}

float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }

// The fragments of mma.m16n8k16, as the PTX manual lays them out.
void multiply(float (&d)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    const unsigned own[] = {a0, a1, a2, a3, b0, b1};
    std::copy(own, own + 6, passed[threadIdx.x]);
    __syncwarp();
    const auto warp = passed + threadIdx.x / 32 * 32;
    for (int i = 0; i < 4; ++i) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k)
            d[i] += from_half(warp[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2] >> k % 2 * 16) *
                    from_half(warp[column * 4 + k % 8 / 2][4 + k / 8] >> k % 2 * 16);
    }
    __syncwarp();
}

template <class Half> void narrow(Half* to, float a, float b) {
    to[0].bits = std::bit_cast<unsigned short>(_Float16(a));
    to[1].bits = std::bit_cast<unsigned short>(_Float16(b));
}
template <class Half> auto widen(Half x) -> decltype(x.bits, 0.0f) { return from_half(x.bits); }
float fast_tanh(float x) { return tanhf(x); }
float fast_exp2(float x) { return exp2f(x); }
float fast_rcp(float x) { return 1 / x; }
float larger(float a, float b) { return a > b || a != a ? a : b; }
float smaller(float a, float b) { return a < b || a != a ? a : b; }
void copy_bytes(void* to, const void* from, int bytes, unsigned) { memcpy(to, from, bytes); }
void init_barrier(unsigned, int) {}
void publish_barriers() {}
void expect_bytes(unsigned, int) {}
void wait(unsigned, unsigned) {}
void wait_for_kernel_ahead() {}
void release_next_kernel() {}

template <class Kernel> void launch(int blocks, int threads, Kernel kernel) {
    for (int warp = 0; warp < threads / 32; ++warp) barriers.emplace_back(32);
    barriers.emplace_back(threads);
    std::vector<std::jthread> running;
    for (int thread = 0; thread < threads; ++thread)
        running.emplace_back([=] {
            for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
                if (thread == 0) memset(memory, 0xff, sizeof memory);
                __syncthreads();
                kernel();
                __syncthreads();
            }
        });
}
