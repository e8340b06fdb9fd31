// Copies operands of any layout into the aligned rows that the tensor-core kernels load.
//
// One launch serves up to three operands. A block takes 64 rows by 64 columns, and a thread two
// runs of eight columns. An operand that lies across K is read in its own order and turned in
// shared memory.
#include "gemm/epilogue.cuh"
#include "gemm/runs.cuh"

struct RepackJob {
    Strided from;
    // Row after row, batch after batch.
    char* to;
    int rows, sparse;
    // Whether it is read along its columns, and whether in aligned groups of four.
    int across, vectors;
    // This job's blocks end here.
    uint32_t end_block;
};

struct Repack {
    RepackJob jobs[3];
    // Set when a value is not the exact sum of three bf16 parts, or their products might overflow.
    uint32_t* unsplittable;
    int k;
    // The columns of a copied row: a multiple of eight. Those past K are zero.
    int pitch;
};

// The place of a thread's two runs in a block's 64 x 64 values. A warp's accesses fill whole
// sectors.
DEVICE int own_line() { return threadIdx.x / 4; }
DEVICE int own_place(int run) { return threadIdx.x % 4 * 8 + 32 * run; }

template <class T, class Reader>
DEVICE void read_groups(Reader reader, const Strided& matrix, bool vectors, int first, int length,
                        Vector<T, 8> (&runs)[2]) {
    const auto column = [&](int group) { return first + own_place(group / 2) + group % 2 * 4; };
    typename Reader::Raw raw[4];
    with_fetch(vectors && column(3) + 4 <= length, length, [&](auto fetch) {
#pragma unroll
        for (int i = 0; i < 4; i++) raw[i] = fetch(reader, matrix, column(i));
    });
    each_of<4, 4>([&](int i, int j) {
        runs[i / 2].at[i % 2 * 4 + j] = reader.decode(raw[i], column(i)).at[j];
    });
}

// Reads this thread's runs of a dense row of `length` values, among the 64 from `first`.
template <class T>
DEVICE void read_dense(const Strided& matrix, bool vectors, int batch, int row, int first,
                       int length, Vector<T, 8> (&runs)[2]) {
    if constexpr (sizeof(T) == 2) {
        if (matrix.column == 1 && first + own_place(1) + 16 <= length) {
            const T* start = matrix.at<T>(batch, row, first);
            Run<T> shifted[2];
#pragma unroll
            for (int i = 0; i < 2; i++) shifted[i].fetch_shifted(start + own_place(i));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const auto pairs = shifted[i].from_shifted(start);
                memcpy(runs + i, &pairs, sizeof pairs);
            }
            return;
        }
    }
    read_groups(RowReader<T>(matrix, batch, row), matrix, vectors, first, length, runs);
}

// Calls `write(rows, row, column, values)` for each of this thread's runs.
template <class T, class Write>
DEVICE void each_run(const Repack& repack, Write write) {
    // The padding spreads both rows and columns over the banks.
    __shared__ T turned[64][sizeof(T) == 2 ? 66 : 65];
    const int index =
        (blockIdx.x >= repack.jobs[0].end_block) + (blockIdx.x >= repack.jobs[1].end_block);
    const RepackJob& job = repack.jobs[index];
    const uint32_t block = blockIdx.x - (index ? repack.jobs[index - 1].end_block : 0);
    const uint32_t steps = (repack.pitch + 63) / 64, slabs = (job.rows + 63) / 64;
    const int batch = block / steps / slabs, first_row = block / steps % slabs * 64;
    const int first_column = block % steps * 64, row = first_row + own_line();
    wait_for_earlier_kernels();

    Vector<T, 8> runs[2];
    if (job.across) {
        const Strided& from = job.from;
        const int column = first_column + own_line();
        read_dense({from.address, from.batch, from.column, from.row}, job.vectors, batch, column,
                   first_row, column < repack.k ? job.rows : 0, runs);
        each_of<2, 8>([&](int i, int j) { turned[own_place(i) + j][own_line()] = runs[i].at[j]; });
        __syncthreads();
        each_of<2, 8>([&](int i, int j) { runs[i].at[j] = turned[own_line()][own_place(i) + j]; });
    }
    if (row >= job.rows) return;
    if (job.sparse) {
        read_groups(RowReader<T, true>(job.from, batch, row), job.from, job.vectors, first_column,
                    repack.k, runs);
    } else if (!job.across) {
        read_dense(job.from, job.vectors, batch, row, first_column, repack.k, runs);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int column = first_column + own_place(i);
        if (column < repack.pitch) write(job.to, int64_t{batch} * job.rows + row, column, runs[i]);
    }
}

// Values are only moved, so one kernel serves both 16-bit types.
#define KERNEL(name, T)                                                                        \
    extern "C" __global__ void __launch_bounds__(256)                                          \
        name(const __grid_constant__ Repack repack) {                                          \
        each_run<T>(repack, [&](char* to, int64_t row, int column, Vector<T, 8> run) {         \
            *reinterpret_cast<Vector<T, 8>*>(to + (row * repack.pitch + column) * sizeof(T)) = \
                run;                                                                           \
        });                                                                                    \
    }

KERNEL(copy_2, bf16)
KERNEL(copy_4, f32)
KERNEL(copy_8, f64)

// Writes each 64 columns of f32 as their three bf16 parts, largest first.
extern "C" __global__ void __launch_bounds__(256) split_f32(const __grid_constant__ Repack repack) {
    each_run<f32>(repack, [&](char* to, int64_t row, int column, Vector<f32, 8> run) {
        Vector<bf16, 8> parts[3];
        bool splits = true;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            f32 rest = run.at[i];
#pragma unroll
            for (auto& part : parts) rest -= widen(part.at[i] = narrow<bf16>(rest));
            splits &= rest == 0 && fabsf(run.at[i]) < 0x1p63f;
        }
        if (!splits) *repack.unsplittable = 1;
        bf16* first =
            reinterpret_cast<bf16*>(to) + (row * repack.pitch + column / 64 * 64) * 3 + column % 64;
#pragma unroll
        for (int i = 0; i < 3; i++) *reinterpret_cast<Vector<bf16, 8>*>(first + 64 * i) = parts[i];
    });
}
