// A matrix-vector product with packed weights. A block copies its rows of them to shared memory before it waits for the
// kernel ahead, so that what follows the wait is short, and holds few registers meanwhile. Its warps share out K.
//
// Tensor cores multiply the codes themselves, read as subnormal float16 numbers. Each thread of a quad has its own run
// of codes, with its own scale. So the inputs of run t go in column 2t alone, whose sums thread t receives.

$constants

constexpr int RUN = 128 / BITS, RUNS = DEPTH / RUN, BLOCKS = DEPTH / BLOCK;
constexpr int PARTS = RUN / 8;  // a run's inputs are this many vectors, with its two halves interleaved
constexpr int JOINED = BLOCKS % 4 ? 2 - BLOCKS % 2 : 8 / sizeof(Factor);  // factors that a thread copies at once
constexpr int TILES = ROWS / 16, WARPS = THREADS / 32;

// The pitches keep the rows that a warp reads at once in different banks.
struct Shared {
    Vector<unsigned, 4> words[ROWS][WORDS_PITCH];
    Vector<half, 8> inputs[RUNS * PARTS];
    Vector<Factor, 2> factors[ROWS][FACTORS_PITCH];  // a scale and a zero point
    unsigned long long barrier;
    float input_sums[RUNS];
    float sums[WARPS][ROWS];
    float statistics[STATISTICS + 1][WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float widen(float x) { return x; }
DEVICE float widen(unsigned char x) { return x; }
DEVICE void keep(half* to, float a, float b) { narrow(to, a, b); }
DEVICE void keep(float* to, float a, float b) { to[0] = a, to[1] = b; }
DEVICE unsigned address_of(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

DEVICE void copy_bytes(void* to, const void* from, int bytes, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address_of(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void multiply(float (&d)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// `zeros` is a pointer, or the one zero point.
template <class T> DEVICE Vector<T, JOINED> zeros_at(const T* zeros, Offset place) { return load<JOINED>(zeros + place); }
DEVICE Vector<float, JOINED> zeros_at(int zero, Offset) {
    Vector<float, JOINED> zeros;
    for (float& each : zeros.at) each = zero;
    return zeros;
}

template <class Scale, class Zeros>
DEVICE void copy_weights(Shared& shared, Offset first, const unsigned* words, const Scale* scales, Zeros zeros) {
    const int rows = COLUMNS % ROWS ? min(int(COLUMNS - first), ROWS) : ROWS;
    const unsigned barrier = address_of(&shared.barrier);
    if (threadIdx.x < 32) {
        if (threadIdx.x == 0) {
            init_barrier(barrier, 1);
            publish_barriers();
        }
        __syncwarp();
        if (threadIdx.x == 0) expect_bytes(barrier, rows * RUNS * 16);
        __syncwarp();
        for (int row = threadIdx.x; row < rows; row += 32)
            copy_bytes(shared.words[row], words + (first + row) * RUNS * 4, RUNS * 16, barrier);
    }
    constexpr int LOADS = (ROWS * BLOCKS / JOINED + THREADS - 1) / THREADS;
#pragma unroll 8
    for (int turn = 0; turn < LOADS; ++turn) {
        const unsigned place = (turn * THREADS + threadIdx.x) * JOINED;
        const Offset from = first * BLOCKS + min(int(place), rows * BLOCKS - JOINED);
        const auto scale = load<JOINED>(scales + from);
        const auto zero = zeros_at(zeros, from);
        Vector<Factor, 2 * JOINED> both;
#pragma unroll
        for (int i = 0; i < JOINED; ++i) keep(both.at + 2 * i, widen(scale.at[i]), widen(zero.at[i]));
        if (ROWS * BLOCKS % (THREADS * JOINED) == 0 || place < ROWS * BLOCKS)
            *reinterpret_cast<decltype(both)*>(&shared.factors[place / BLOCKS][place % BLOCKS]) = both;
    }
}

template <class Combine> DEVICE float across_block(float (&partial)[WARPS], float x, Combine combine) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) x = combine(x, __shfl_xor_sync(~0u, x, distance));
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = partial[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) x = combine(x, partial[warp]);
    return x;
}

DEVICE void keep_inputs(Shared& shared, int vector, Vector<half, 8> inputs) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += widen(inputs.at[i]);
#pragma unroll
    for (int distance = 1; distance < PARTS; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (vector >= RUNS * PARTS) return;
    shared.inputs[vector] = inputs;
    if (vector % PARTS == 0) shared.input_sums[vector / PARTS] = sum;
}

DEVICE void multiply_rows(Shared& shared) {
    const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
    __syncthreads();
    wait(address_of(&shared.barrier), 0);
    float sums[2 * TILES] = {};
#pragma unroll(TILES > 2 ? 2 : 4)
    for (int start = 0; start < RUNS; start += 4 * WARPS) {
        if (RUNS % (4 * WARPS) && start + 4 * warp >= RUNS) break;
        const bool inside = RUNS % 4 == 0 || start + 4 * warp + own < RUNS;
        const int run = inside ? start + 4 * warp + own : RUNS - 1;
        Vector<unsigned, 4> inputs[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
            inputs[part] = load<4>(reinterpret_cast<const unsigned*>(shared.inputs + run * PARTS + part), row == 2 * own);
        const float input_sum = shared.input_sums[run];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            const auto upper = shared.words[16 * tile + row][run], lower = shared.words[16 * tile + row + 8][run];
            float products[2][4] = {};  // The second is for codes that lie four bits up, and so count 16 times.
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                const int shift = part * BITS / 8 * 8, raised = part * BITS % 8;
                const auto pair = [&](unsigned word) { return word >> shift & 0x10001u * ((1 << BITS) - 1) << raised; };
#pragma unroll
                for (int i = 0; i < 4; i += 2)
                    multiply(products[raised / 4], pair(upper.at[i]), pair(lower.at[i]), pair(upper.at[i + 1]),
                             pair(lower.at[i + 1]), inputs[part].at[i], inputs[part].at[i + 1]);
            }
#pragma unroll
            for (int line = 0; line < 2; ++line) {
                const auto factor = shared.factors[16 * tile + row + 8 * line][run * RUN / BLOCK];
                const float codes = products[0][2 * line] * 0x1p24f + products[1][2 * line] * 0x1p20f;
                if (inside) sums[2 * tile + line] += (codes - widen(factor.at[1]) * input_sum) * widen(factor.at[0]);
            }
        }
    }
    if (RELEASE == LATE) release_next_kernel();
#pragma unroll
    for (int line = 0; line < 2 * TILES; ++line) {
        sums[line] += __shfl_xor_sync(~0u, sums[line], 1);
        sums[line] += __shfl_xor_sync(~0u, sums[line], 2);
        if (own == 0) shared.sums[warp][8 * line + row] = sums[line];
    }
    __syncthreads();
}

DEVICE float sum_of(const Shared& shared, int row) {
    float sum = shared.sums[0][row];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) sum += shared.sums[warp][row];
    return sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void $entry($parameters) {
    extern __shared__ __align__(16) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    OverflowWatch watch;
    bool in_range = true, in_bounds = true;
    const int thread = threadIdx.x;
    if (RELEASE == EARLY) release_next_kernel();
$body
}
