// Persistent flash attention. One producer thread copies queries, keys and values by TMA. Each consumer warpgroup has
// 64 queries, and multiplies one block's weights by its values while it works out the next block's softmax. A second
// producer warp computes the STAGED parts of the logits that depend only on the key, such as a padding mask.

$constants

constexpr int ROWS = 64 * CONSUMERS, PANEL_BYTES = KEYS * 128;  // a tile is stored in panels of 64 columns
constexpr int DEPTH_PANELS = (DEPTH + 63) / 64, WIDTH_PANELS = (WIDTH + 63) / 64;
constexpr int QUERY_BYTES = DEPTH_PANELS * ROWS * 128;
constexpr int KEY_BYTES = DEPTH_PANELS * PANEL_BYTES, VALUE_BYTES = WIDTH_PANELS * PANEL_BYTES;
constexpr int LINES = 2, RUNS = WIDTH / 16;  // a thread has this many rows of results, and runs in each
#define MINUS_INFINITY __int_as_float(0xff800000)

DEVICE void score(float (&sums)[KEYS / 2], unsigned long long left, unsigned long long right, int adding) {
$score
}
DEVICE void mix(float (&sums)[WIDTH / 2], const unsigned* left, unsigned long long right, int adding) {
$mix
}

// What the epilogue reads for one run of columns.
struct Fetched {
$fetched
};

// A ring of tiles, with the barriers that say when each is full and when it is free again. One lane of a warp frees a
// tile, or ALL of them if they read it themselves and not only through the tensor cores.
template <int N, int BYTES, int PANELS, bool ALL = false> struct Queue : Ring<N> {
    unsigned tiles, barriers;
    DEVICE unsigned tile() const { return tiles + this->slot * BYTES; }
    DEVICE unsigned full() const { return barriers + 16 * this->slot; }
    DEVICE void init(int writers) const {
        for (int i = 0; i < N; ++i) {
            init_barrier(barriers + 16 * i, writers);
            init_barrier(barriers + 16 * i + 8, (ALL ? 128 : 4) * CONSUMERS);
        }
    }
    DEVICE void wait_until_free() const { wait(full() + 8, this->phase ^ 1); }
    DEVICE void wait_until_full() const { wait(full(), this->phase); }
    DEVICE void pop() { if (ALL || threadIdx.x % 32 == 0) arrive(full() + 8); this->next(); }
    DEVICE void push(const TensorMap& map, int row, int start) {
        wait_until_free();
        expect_bytes(full(), BYTES);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel)
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(tile() + panel * (BYTES / PANELS)), "l"(&map),
                         "r"(full()), "r"(panel * 64), "r"(row), "r"(start) : "memory");
        this->next();
    }
};

extern "C" __global__ __launch_bounds__(128 * CONSUMERS + 128, 1) void attention($parameters) {
$sizes
    extern __shared__ char memory[];
    const unsigned base = __cvta_generic_to_shared(memory), first = (base + 1023) & ~1023u;
    const unsigned end = first + QUERY_STAGES * QUERY_BYTES + STAGES * (KEY_BYTES + VALUE_BYTES);
    Queue<QUERY_STAGES, QUERY_BYTES, DEPTH_PANELS> queries{{}, first, end};
    Queue<STAGES, KEY_BYTES, DEPTH_PANELS, (STAGED > 0)> keys{{}, first + QUERY_STAGES * QUERY_BYTES, end + 32};
    Queue<STAGES, VALUE_BYTES, WIDTH_PANELS> values{{}, keys.tiles + STAGES * KEY_BYTES, end + 32 + 16 * STAGES};
    float* const staging = reinterpret_cast<float*>(memory + (end + 256 - base));
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    // If a mask makes the tiles UNEVEN, the last rows come first, since a causal one leaves them the most keys, and
    // every other lap deals them out in reverse. A tile takes the blocks of keys in [from, to).
    const auto for_each_tile = [&](auto work) {
        for (int lap = 0; lap * gridDim.x < heads * blocks; ++lap) {
            const int tile = lap * gridDim.x + (UNEVEN && lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            if (tile >= heads * blocks) break;
            const int head = UNEVEN ? tile % heads : tile / blocks;
            const int m0 = (UNEVEN ? blocks - 1 - tile / heads : tile % blocks) * ROWS;
            int begin = 0, end = CAUSAL ? min(length, m0 + ROWS + CAUSAL_OFFSET) : length;
$margins
            work(head, m0, begin / KEYS, (end + KEYS - 1) / KEYS);
        }
    };

    if (threadIdx.x == 128 * CONSUMERS) {
$prefetch_maps
        queries.init(1);
        keys.init(STAGED > 0 ? 33 : 1);
        values.init(1);
        publish_barriers();
    }
    __syncthreads();
    if (RELEASE == EARLY) release_next_kernel();
    wait_for_kernel_ahead();
    if (RELEASE == STARTED) release_next_kernel();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 40 : 32));
        if (threadIdx.x == 128 * CONSUMERS) {
            for_each_tile([&](int head, int m0, int from, int to) {
$locate
$starts
                queries.push($query_map, m0, query_start);
#pragma unroll 1
                for (int step = from; step <= to; ++step) {  // in the order that they are used
                    if (step < to) keys.push($key_map, step * KEYS, key_start);
                    if (step > from) values.push($value_map, (step - 1) * KEYS, value_start);
                }
            });
            if (RELEASE == LATE) release_next_kernel();
        } else if (STAGED > 0 && warp == 4 * CONSUMERS + 1) {
            for_each_tile([&](int head, int, int from, int to) {
$locate
#pragma unroll 1
                for (int step = from; step < to; ++step, keys.next()) {
                    float found[KEYS / 32][STAGED + 1];
#pragma unroll
                    for (int i = 0; i < KEYS / 32; ++i) {
                        const Offset n = min(step * KEYS + i * 32 + lane, length - 1);
$stage
                    }
                    keys.wait_until_free();
#pragma unroll
                    for (int i = 0; i < KEYS / 32 * STAGED; ++i)
                        staging[keys.slot * STAGED * KEYS + i * 32 + lane] = found[i % (KEYS / 32)][i / (KEYS / 32)];
                    arrive(keys.full());
                }
            });
        }
        return;
    }

    if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : 160));
    const int consumer = warp / 4;
    // If ORDERED, the consumers start their multiplies in turn, so that one's exponentials meet another's multiplies.
    const auto take_turn = [&] { if (ORDERED) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); };
    const auto pass_turn = [&] {
        if (ORDERED) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % CONSUMERS) : "memory");
    };
    if (consumer == CONSUMERS - 1) pass_turn();
    OverflowWatch watch;
    bool in_range = true, in_bounds = true;

    for_each_tile([&](int head, int m0, int from, int to) {
$locate
        // A thread has two rows, eight apart, and two of every eight columns.
        const int first_row = m0 + warp * 16 + lane / 4;
        float scores[KEYS / 2], sums[WIDTH / 2], decay[2], total[2] = {0, 0};
        float top[2] = {MINUS_INFINITY, MINUS_INFINITY};
        unsigned weights[KEYS / 4];

        const auto start_scores = [&] {
            const auto left = tile_descriptor<128>(queries.tile() + consumer * 64 * 128);
            const auto right = tile_descriptor<128>(keys.tile());
            begin_multiplies();
#pragma unroll
            for (int d = 0; d < DEPTH; d += 16)
                score(scores, left + d / 64 * ROWS * 8 + d % 64 / 8, right + d / 64 * KEYS * 8 + d % 64 / 8, d > 0);
            commit_multiplies();
        };
        const auto start_sums = [&](bool adding) {
            values.wait_until_full();
            // The values are read transposed, so their descriptor also says how far apart the panels lie.
            const auto right = tile_descriptor<128>(values.tile()) + ((PANEL_BYTES / 16 - 1) << 16);
            begin_multiplies();
#pragma unroll
            for (int n = 0; n < KEYS; n += 16) mix(sums, weights + n / 4, right + n * 8, n > 0 || adding);
            commit_multiplies();
        };
        const auto softmax = [&](int step) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i) pin(scores[i]);
            if constexpr (!PLAIN) {
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i) {
                    const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
                    const Offset m = min(first_row + i / 2 % 2 * 8, rows - 1), n = min(step * KEYS + column, length - 1);
                    const auto staged = [&](int part) {
                        const float* pair = staging + (keys.slot * STAGED + part) * KEYS + i / 4 * 8 + lane % 4 * 2;
                        return load<2>(pair).at[i % 2];
                    };
$logits
                }
            }
            keys.pop();
            const int last = step * KEYS + KEYS - 1;
            if ((RAGGED && last >= length) || (CAUSAL && last > m0 + consumer * 64 + CAUSAL_OFFSET)) {
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i) {
                    const int limit = CAUSAL ? min(length, first_row + i / 2 % 2 * 8 + CAUSAL_OFFSET + 1) : length;
                    if (i / 4 * 8 + i % 2 >= limit - step * KEYS - lane % 4 * 2) scores[i] = MINUS_INFINITY;
                }
            }
            float shift[2], scaled[2];
#pragma unroll
            for (int line = 0; line < 2; ++line) {
                float peak = top[line];
#pragma unroll
                for (int i = 0; i < KEYS / 4; ++i) peak = fmaxf(peak, scores[i / 2 * 4 + line * 2 + i % 2]);
                peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
                peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
                shift[line] = peak == MINUS_INFINITY ? 0 : peak;
                scaled[line] = shift[line] * FACTOR;
                decay[line] = fast_exp2((top[line] - shift[line]) * FACTOR);
                top[line] = peak;
                total[line] *= decay[line];
            }
            // One multiply-add serves only while the rounding of `scaled` is far below 1. A mask may add -3e38.
            if (!PLAIN || __any_sync(~0u, fmaxf(fabsf(scaled[0]), fabsf(scaled[1])) > 4096)) {
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i) scores[i] -= shift[i / 2 % 2];
                scaled[0] = scaled[1] = 0;
            }
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i)
                total[i / 2 % 2] += scores[i] = fast_exp2(fmaf(scores[i], FACTOR, -scaled[i / 2 % 2]));
        };
        const auto round_weights = [&] {
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                Vector<Element, 2> pair;
                narrow(pair.at, scores[2 * i], scores[2 * i + 1]);
                memcpy(weights + i, &pair, 4);
            }
        };
        const auto finish_sums = [&] {
            wait_for_multiplies<0>();
            values.pop();
#pragma unroll
            for (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
        };

        queries.wait_until_full();
        keys.wait_until_full();
        take_turn();
        start_scores();
        pass_turn();
        wait_for_multiplies<0>();
        softmax(from);
        round_weights();
        if (from + 1 < to) keys.wait_until_full();
#pragma unroll 1
        for (int step = from + 1; step < to; ++step) {
            take_turn();
            start_scores();
            start_sums(step > from + 1);
            pass_turn();
            wait_for_multiplies<1>();
            softmax(step);
            // Waiting for the next keys here ends a basic block, or ptxas would wait for the sums before the softmax.
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i) pin(scores[i]);
            if (step + 1 < to) keys.wait_until_full();
            finish_sums();
#pragma unroll
            for (int i = 0; i < WIDTH / 2; ++i) sums[i] *= decay[i / 2 % 2];
            round_weights();
        }
        queries.pop();
        start_sums(to > from + 1);
        // The scores' registers are free by now, and these loads hide behind the last multiply.
        const bool odd = lane % 2;
        const auto run_of = [&](int run) { return Offset(run * 4 + odd * 2 + lane % 4 / 2); };
        Fetched fetched[RUNS] = {};
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            Fetched& found = fetched[run];
            const Offset v = run_of(run);
            if (v * 4 >= OUTPUTS) continue;
$fetch_columns
#pragma unroll
            for (int line = 0; line < LINES; ++line) {
                const Offset m = first_row + 8 * line;
                if (m >= rows) continue;
$fetch_rows
            }
        }
        finish_sums();

#pragma unroll
        for (int line = 0; line < 2; ++line) {
            float whole = total[line] + __shfl_xor_sync(~0u, total[line], 1);
            whole += __shfl_xor_sync(~0u, whole, 2);
            const float share = fast_rcp(whole);
            const Offset m = first_row + 8 * line;
#pragma unroll
            for (int run = 0; run < RUNS; ++run) {
                // Neighbouring lanes swap two columns, after which each has four adjacent ones.
                float sum[4];
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const float low = sums[run * 8 + line * 2 + i], high = sums[run * 8 + line * 2 + i + 4];
                    const float other = __shfl_xor_sync(~0u, odd ? low : high, 1);
                    sum[i] = odd ? other : low;
                    sum[i + 2] = odd ? high : other;
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) sum[i] = ZERO_NAN && !(whole > 0) ? 0 : sum[i] * share;
                const Fetched& found = fetched[run];
                const Offset v = run_of(run);
                if (m >= rows || v * 4 >= OUTPUTS) continue;
$epilogue
            }
        }
    });
    if (consumer == 0) take_turn();
$report
}
