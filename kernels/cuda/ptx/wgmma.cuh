// Hopper's warpgroup products: 64 rows by N columns, both operands in shared memory.
//
// Lane `l` of warp `w` holds sum `i` at row `16w + l/4 + 8(i/2 % 2)`, column `8(i/4) + 2(l%4) + i%2`.
#pragma once

#include "ptx/sync.cuh"

namespace wgmma {

DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait.
template <int COUNT>
DEVICE void pin(f32 (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Describes a tile whose swizzled rows are `ROW_BYTES` long. Where the rows run across K, each
// further 64 of them lie in the next box of 64 x 64 values.
template <int ROW_BYTES>
DEVICE uint64_t descriptor(uint32_t base, int offset) {
    constexpr uint64_t SWIZZLE = ROW_BYTES == 128 ? 1 : 2, BAND = 8 * ROW_BYTES, BOX = 8192;
    const uint32_t low = uint32_t(BOX / 16 << 16 | (base & 0x3FFFF) >> 4) + (offset >> 4);
    return SWIZZLE << 62 | BAND / 16 << 32 | low;
}

template <int N>
struct Shape;

// Inline assembly takes no arrays, so each width's operand list extends the one before.
// clang-format off
#define WGMMA_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define WGMMA_NAMES_8 "%0,%1,%2,%3"
#define WGMMA_SUMS_8 WGMMA_FOUR(0)
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ",%4,%5,%6,%7"
#define WGMMA_SUMS_16 WGMMA_SUMS_8, WGMMA_FOUR(4)
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_SUMS_32 WGMMA_SUMS_16, WGMMA_FOUR(8), WGMMA_FOUR(12)
#define WGMMA_NAMES_48 WGMMA_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WGMMA_SUMS_48 WGMMA_SUMS_32, WGMMA_FOUR(16), WGMMA_FOUR(20)
#define WGMMA_NAMES_64 WGMMA_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_SUMS_64 WGMMA_SUMS_48, WGMMA_FOUR(24), WGMMA_FOUR(28)
#define WGMMA_NAMES_80 WGMMA_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WGMMA_SUMS_80 WGMMA_SUMS_64, WGMMA_FOUR(32), WGMMA_FOUR(36)
#define WGMMA_NAMES_96 WGMMA_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_SUMS_96 WGMMA_SUMS_80, WGMMA_FOUR(40), WGMMA_FOUR(44)
#define WGMMA_NAMES_112 WGMMA_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WGMMA_SUMS_112 WGMMA_SUMS_96, WGMMA_FOUR(48), WGMMA_FOUR(52)
#define WGMMA_NAMES_128 WGMMA_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_SUMS_128 WGMMA_SUMS_112, WGMMA_FOUR(56), WGMMA_FOUR(60)
#define WGMMA_NAMES_144 WGMMA_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA_SUMS_144 WGMMA_SUMS_128, WGMMA_FOUR(64), WGMMA_FOUR(68)
#define WGMMA_NAMES_160 WGMMA_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA_SUMS_160 WGMMA_SUMS_144, WGMMA_FOUR(72), WGMMA_FOUR(76)
#define WGMMA_NAMES_176 WGMMA_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WGMMA_SUMS_176 WGMMA_SUMS_160, WGMMA_FOUR(80), WGMMA_FOUR(84)
#define WGMMA_NAMES_192 WGMMA_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_SUMS_192 WGMMA_SUMS_176, WGMMA_FOUR(88), WGMMA_FOUR(92)
#define WGMMA_NAMES_208 WGMMA_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WGMMA_SUMS_208 WGMMA_SUMS_192, WGMMA_FOUR(96), WGMMA_FOUR(100)

#define WGMMA_ISSUE(N, OPERATION, KEEP, OPERANDS)                                                  \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;\n"                             \
                 "wgmma.mma_async" OPERATION " {" WGMMA_NAMES_##N "}, " OPERANDS "; }"             \
                 : WGMMA_SUMS_##N                                                                  \
                 : "l"(a), "l"(b), "r"(int{keep}), "r"(metadata), "n"(HALF), "n"(int{A_ACROSS}),   \
                   "n"(int{B_ACROSS}))

#define WGMMA_16_BIT(N, TYPE, A, B, KEEP, METADATA, SELECTOR, TRANSPOSE_A, TRANSPOSE_B)            \
    if constexpr (SPARSE)                                                                          \
        WGMMA_ISSUE(N, ".sp.sync.aligned.m64n" #N "k32.f32." TYPE "." TYPE, KEEP,                  \
                    A ", " B ", " METADATA ", " SELECTOR ", keep, 1, 1, 0, " TRANSPOSE_B);         \
    else                                                                                           \
        WGMMA_ISSUE(N, ".sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE, KEEP,                     \
                    A ", " B ", keep, 1, 1, " TRANSPOSE_A ", " TRANSPOSE_B)

// `sums = a * b + (keep ? sums : 0)` over 32 bytes of each row of `a`. A sparse product reads
// `HALF` of its metadata. f32 operands are cut to TF32.
#define WGMMA_SHAPE(N, A, B, KEEP, METADATA, SELECTOR, TRANSPOSE_A, TRANSPOSE_B)                   \
    template <>                                                                                    \
    struct Shape<N> {                                                                              \
        template <class T, bool SPARSE, int HALF, bool A_ACROSS, bool B_ACROSS>                    \
        static DEVICE void multiply(f32 (&sums)[N / 2], uint64_t a, uint64_t b, uint32_t metadata, \
                                    bool keep) {                                                   \
            if constexpr (std::is_same_v<T, f16>) {                                                \
                WGMMA_16_BIT(N, "f16", A, B, KEEP, METADATA, SELECTOR, TRANSPOSE_A, TRANSPOSE_B);       \
            } else if constexpr (std::is_same_v<T, bf16>) {                                        \
                WGMMA_16_BIT(N, "bf16", A, B, KEEP, METADATA, SELECTOR, TRANSPOSE_A, TRANSPOSE_B);      \
            } else {                                                                               \
                WGMMA_ISSUE(N, ".sync.aligned.m64n" #N "k8.f32.tf32.tf32", KEEP,                   \
                            A ", " B ", keep, 1, 1");                                              \
            }                                                                                      \
        }                                                                                          \
    };

WGMMA_SHAPE(8, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
WGMMA_SHAPE(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
WGMMA_SHAPE(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
WGMMA_SHAPE(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
WGMMA_SHAPE(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
WGMMA_SHAPE(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
WGMMA_SHAPE(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
WGMMA_SHAPE(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
WGMMA_SHAPE(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
WGMMA_SHAPE(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
WGMMA_SHAPE(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
WGMMA_SHAPE(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
WGMMA_SHAPE(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
WGMMA_SHAPE(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
// clang-format on

}  // namespace wgmma
