// A persistent matmul. One producer thread fills a ring of tiles by TMA; warpgroups of consumers multiply them and run
// the epilogue. With PINGPONG two consumers take turns at whole tiles, so that one's epilogue hides behind the other's
// multiplies; otherwise they share each tile by rows. The two blocks of a cluster take neighbouring tiles, and each
// copies half of the operand that those have in common to both.
//
// TMA permutes each 32 columns of the right operand, so that a thread's accumulators are runs of 8 adjacent columns.
// The epilogue then reads and writes global memory 16 bytes at a time, straight from registers.

$constants

constexpr int CLUSTER = CLUSTER_ROWS * CLUSTER_COLUMNS;
constexpr int SHARERS = PINGPONG ? 1 : CONSUMERS;  // of a tile
constexpr int SLABS = ROWS / SHARERS / 64;         // one instruction multiplies 64 rows
constexpr int LINES = 2 * SLABS, RUNS = COLUMNS / 32;  // a thread has this many rows, and runs in each
// With few rows, the tensor cores read past those that were copied, and make rows of results that are never stored.
constexpr int LEFT_BYTES = COPIED_ROWS * DEPTH_BYTES, STAGE_BYTES = LEFT_BYTES + COLUMNS * DEPTH_BYTES;
constexpr int BAND = 8;  // tiles are visited in bands of rows, so that what they share stays in L2

DEVICE void multiply(Sum (&sums)[COLUMNS / 2], unsigned long long left, unsigned long long right, int adding) {
$multiply
}

// What the epilogue reads for one run of columns. It is loaded AHEAD runs before it is needed, and the first HELD
// runs before the main loop.
struct Fetched {
$fetched
};

// A tile, or one of the SPLITS parts of K that each tile from WHOLE on is cut into.
struct Work { int b, m0, n0, tile, first, last; };

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) $cluster void $entry($parameters) {
$sizes
    extern __shared__ char memory[];
    const unsigned tiles = (unsigned(__cvta_generic_to_shared(memory)) + 1023) & ~1023u;
    const unsigned full = tiles + STAGES * STAGE_BYTES + (ROWS - COPIED_ROWS) * DEPTH_BYTES;
    const unsigned empty = full + 8 * STAGES, turn = empty + 8 * STAGES;
    const int rank = blockIdx.x % CLUSTER, clusters = gridDim.x / CLUSTER, lane = threadIdx.x % 32;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    const auto locate = [&](int unit) {
        Work work{0, 0, 0, unit, 0, steps};
        if (SPLITS > 1 && unit >= WHOLE) {
            const int part = (unit - WHOLE) % SPLITS;
            work = {0, 0, 0, WHOLE + (unit - WHOLE) / SPLITS, part * steps / SPLITS, (part + 1) * steps / SPLITS};
        }
        work.b = BATCHED ? work.tile / (down * across) : 0;
        const int tile = work.tile - work.b * down * across;
        const int top = tile / (BAND * across) * BAND, place = tile % (BAND * across);
        const int height = min(down - top, BAND);
        work.m0 = ((top + place % height) * CLUSTER_ROWS + rank % CLUSTER_ROWS) * ROWS;
        work.n0 = (place / height * CLUSTER_COLUMNS + rank % CLUSTER_COLUMNS) * COLUMNS;
        return work;
    };

    if (threadIdx.x == 128 * CONSUMERS) {
$prefetch_maps
        for (int slot = 0; slot < STAGES; ++slot) {
            init_barrier(full + 8 * slot, 1);
            init_barrier(empty + 8 * slot, 4 * SHARERS * CLUSTER);
        }
        init_barrier(turn, 4);
        init_barrier(turn + 8, 4);
        publish_barriers();
    }
    __syncthreads();
    if (CLUSTER > 1) { cluster_arrive(); cluster_wait(); }
    if (RELEASE == EARLY) release_next_kernel();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (THREADS == 384) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 128 * CONSUMERS) {
            const auto copy_right = [&](const Work& work, int step, int slot) {
                const int share = rank % CLUSTER_ROWS * (COLUMNS / CLUSTER_ROWS), n = work.n0 + share, b = work.b;
                const unsigned to = tiles + slot * STAGE_BYTES + LEFT_BYTES + share * DEPTH_BYTES;
                const unsigned barrier = full + 8 * slot;
                expect_bytes(barrier, STAGE_BYTES);
$copy_right
            };
            // Weights do not depend on the kernel ahead, so the first ones are on their way before it has ended.
            const Work start = locate(blockIdx.x / CLUSTER);
            int early = EARLY_WEIGHTS ? min(start.last - start.first, STAGES) : 0;
            for (int slot = 0; slot < early; ++slot) copy_right(start, start.first + slot, slot);
            wait_for_kernel_ahead();
            if (RELEASE == STARTED) release_next_kernel();
            Ring<STAGES> ring;
            for (int unit = blockIdx.x / CLUSTER; unit < units; unit += clusters) {
                const Work work = locate(unit);
                const int share = rank % CLUSTER_COLUMNS * (ROWS / CLUSTER_COLUMNS), m = work.m0 + share, b = work.b;
$locate_left
#pragma unroll 1
                for (int step = work.first; step < work.last; ++step, ring.next()) {
                    if (early > 0) {
                        --early;
                    } else {
                        wait(empty + 8 * ring.slot, ring.phase ^ 1);
                        copy_right(work, step, ring.slot);
                    }
                    const unsigned to = tiles + ring.slot * STAGE_BYTES + share * DEPTH_BYTES;
                    const unsigned barrier = full + 8 * ring.slot;
$copy_left
                }
            }
            if (RELEASE == LATE) release_next_kernel();
            // The other block's consumers arrive on this block's barriers, which must outlive that.
            for (int slot = 0; CLUSTER > 1 && slot < STAGES; ++slot, ring.next())
                wait(empty + 8 * ring.slot, ring.phase ^ 1);
        }
        return;
    }

    if constexpr (THREADS == 384) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
$prefetch
    wait_for_kernel_ahead();
    const int consumer = warp / 4, first_row = PINGPONG ? 0 : consumer * 64 * SLABS;
    const auto give_back = [&](int slot) {
        if (CLUSTER == 1 && lane == 0) arrive(empty + 8 * slot);
        if (CLUSTER > 1 && lane < CLUSTER) arrive_in(lane, empty + 8 * slot);
    };
    Ring<STAGES> ring;
    OverflowWatch watch;
    bool in_range = true, in_bounds = true;
    for (int unit = blockIdx.x / CLUSTER, lap = 0; unit < units; unit += clusters, ++lap) {
        const Work work = locate(unit);
        if (PINGPONG && lap % 2 != consumer) {
            ring.skip(work.last - work.first);
            continue;
        }
        const Offset b = work.b;
        const auto row_of = [&](int line) {
            return Offset(work.m0 + first_row + line / 2 * 64 + warp % 4 * 16 + line % 2 * 8 + lane / 4);
        };
        const auto run_of = [&](int run) { return Offset(work.n0 / 8 + run * 4 + lane % 4); };
        Fetched fetched[RUNS];
        const auto fetch = [&](int run) {
            Fetched& found = fetched[run];
            found = {};
            const Offset v = run_of(run);
            if (RAGGED_COLUMNS && v * 8 >= columns) return;
$fetch_columns
#pragma unroll
            for (int line = 0; line < LINES; ++line) {
                const Offset m = row_of(line);
                if (RAGGED_ROWS && m >= rows) continue;
$fetch_rows
            }
        };
#pragma unroll
        for (int run = 0; run < HELD; ++run) fetch(run);

        Sum sums[SLABS][COLUMNS / 2];
        if (PINGPONG) wait(turn + 8 * consumer, (lap / 2 + 1 - consumer) & 1);
        int previous = 0;
#pragma unroll 1
        for (int step = work.first; step < work.last; ++step, ring.next()) {
            const unsigned stage = tiles + ring.slot * STAGE_BYTES;
            const auto left = tile_descriptor<DEPTH_BYTES>(stage + first_row * DEPTH_BYTES);
            const auto right = tile_descriptor<DEPTH_BYTES>(stage + LEFT_BYTES);
            wait(full + 8 * ring.slot, ring.phase);
            begin_multiplies();
#pragma unroll
            for (int at = 0; at < DEPTH_BYTES; at += 32)
#pragma unroll
                for (int slab = 0; slab < SLABS; ++slab)
                    multiply(sums[slab], left + (slab * 64 * DEPTH_BYTES + at) / 16, right + at / 16,
                             at > 0 || step > work.first);
            commit_multiplies();
            wait_for_multiplies<1>();
            if (step > work.first) give_back(previous);
            previous = ring.slot;
        }
        if (PINGPONG && lane == 0) arrive(turn + 8 * (1 - consumer));
        wait_for_multiplies<0>();
        give_back(previous);
#pragma unroll
        for (int i = 0; i < SLABS * COLUMNS / 2; ++i) pin(sums[i / (COLUMNS / 2)][i % (COLUMNS / 2)]);

        if (SPLITS > 1 && unit >= WHOLE) {
            // Each warp leaves its part in memory. The last to do so adds them all, in a fixed order.
            constexpr int QUADS = COLUMNS / 8, AREA = SLABS * QUADS * 32;
            const int cell = ((work.tile - WHOLE) * CLUSTER + rank) * 4 * SHARERS + warp % (4 * SHARERS);
            Vector<Sum, 4>* parts = reinterpret_cast<Vector<Sum, 4>*>($parts) + cell * SPLITS * AREA + lane;
            int* const counter = static_cast<int*>($counters) + cell;
#pragma unroll
            for (int i = 0; i < SLABS * QUADS; ++i) {
                const Sum* own = sums[i / QUADS] + i % QUADS * 4;
                parts[(unit - WHOLE) % SPLITS * AREA + i * 32] = {own[0], own[1], own[2], own[3]};
            }
            __syncwarp();
            int ahead = 0;
            if (lane == 0) asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"  // the last one wraps it to zero
                                        : "=r"(ahead) : "l"(counter), "n"(SPLITS - 1) : "memory");
            __syncwarp();
            if (__shfl_sync(~0u, ahead, 0) != SPLITS - 1) continue;
#pragma unroll
            for (int i = 0; i < SLABS * QUADS; ++i) {
                Sum* own = sums[i / QUADS] + i % QUADS * 4;
#pragma unroll
                for (int part = 0; part < SPLITS; ++part) {
                    const Vector<Sum, 4> quad = parts[part * AREA + i * 32];
#pragma unroll
                    for (int j = 0; j < 4; ++j) own[j] = part ? own[j] + quad.at[j] : quad.at[j];
                }
            }
        }

#pragma unroll
        for (int run = HELD; run < AHEAD; ++run) fetch(run);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            if (run + AHEAD < RUNS) fetch(run + AHEAD);
            const Fetched& found = fetched[run];
            const Offset v = run_of(run);
#pragma unroll
            for (int line = 0; line < LINES; ++line) {
                const Offset m = row_of(line);
                if ((RAGGED_COLUMNS && v * 8 >= columns) || (RAGGED_ROWS && m >= rows)) continue;
                Product sum[8];
#pragma unroll
                for (int i = 0; i < 8; ++i) sum[i] = sums[line / 2][run * 16 + i / 2 * 4 + line % 2 * 2 + i % 2];
$epilogue
            }
        }
    }
$report
}
