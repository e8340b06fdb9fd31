// Copies operands of any layout into the aligned rows that the tensor-core kernels load.
//
// One launch serves up to three operands. A block takes 64 rows by 64 columns, and a thread two
// runs of eight columns.
#include "gemm/reader.cuh"

struct RepackJob {
    Strided from;
    // Row after row, batch after batch.
    char* to;
    int rows, vectors, sparse;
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

// Sixteen bytes from any even address, out of the two aligned pieces that hold them.
DEVICE uint4 load_unaligned(const void* address) {
    const uint32_t early = size_t(address) % 16;
    const auto* pieces = reinterpret_cast<const uint4*>(static_cast<const char*>(address) - early);
    const uint4 low = pieces[0], high = pieces[1];
    uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) words[i] = early & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++) words[i] = early & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], early % 4 * 8); };
    return {word(0), word(1), word(2), word(3)};
}

// Calls `write(rows, row, column, values)` for each of this thread's runs.
template <class T, class Write>
DEVICE void each_run(const Repack& repack, Write write) {
    const int index =
        (blockIdx.x >= repack.jobs[0].end_block) + (blockIdx.x >= repack.jobs[1].end_block);
    const RepackJob& job = repack.jobs[index];
    const uint32_t block = blockIdx.x - (index ? repack.jobs[index - 1].end_block : 0);
    const uint32_t steps = (repack.pitch + 63) / 64, slabs = (job.rows + 63) / 64;
    const Quarter quarter(job.from);
    const int batch = block / steps / slabs, row = block / steps % slabs * 64 + quarter.row;
    // Runs lie so that a warp's stores fill whole sectors.
    const int gap = Quarter::crosses(job.from) ? 8 : 32;
    const int first = block % steps * 64 + quarter.piece * (gap == 8 ? 16 : 8);
    wait_for_earlier_kernels();
    if (row >= job.rows) return;

    Vector<T, 8> runs[2];
    const auto read = [&](auto reader) {
        const auto column = [&](int group) { return first + group / 2 * gap + group % 2 * 4; };
        typename decltype(reader)::Raw raw[4];
        with_fetch(job.vectors && column(3) + 4 <= repack.k, repack.k, [&](auto fetch) {
#pragma unroll
            for (int i = 0; i < 4; i++) raw[i] = fetch(reader, job.from, column(i));
        });
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto group = reader.decode(raw[i], column(i));
#pragma unroll
            for (int j = 0; j < 4; j++) runs[i / 2].at[i % 2 * 4 + j] = group.at[j];
        }
    };
    // The shifting loads reach up to eight columns further.
    const bool shifts =
        sizeof(T) == 2 && !job.sparse && job.from.column == 1 && first + gap + 16 <= repack.k;
    if (shifts) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            reinterpret_cast<uint4&>(runs[i]) =
                load_unaligned(job.from.at<T>(batch, row, first + i * gap));
    } else if (job.sparse) {
        read(RowReader<T, true>(job.from, batch, row));
    } else {
        read(RowReader<T>(job.from, batch, row));
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int column = first + i * gap;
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
