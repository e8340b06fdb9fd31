// Hopper's warpgroup products: 64 rows by N columns.
//
// Lane `l` of warp `w` holds sum `i` at row `16w + l/4 + 8(i/2 % 2)`, column `8(i/4) + 2(l%4) +
// i%2`.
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
template <int SLABS, int COUNT>
DEVICE void pin(f32 (&sums)[SLABS][COUNT]) {
#pragma unroll
    for (int i = 0; i < SLABS * COUNT; i++)
        asm volatile("" : "+f"(sums[i / COUNT][i % COUNT])::"memory");
}

// Describes a tile whose swizzled rows are `ROW_BYTES` long. Where the rows run across K, each
// further 64 of them lie in the next box of 64 x 64 values.
template <int ROW_BYTES>
DEVICE uint64_t descriptor(uint32_t base, int offset) {
    constexpr uint64_t SWIZZLE = ROW_BYTES == 128 ? 1 : 2, BAND = 8 * ROW_BYTES, BOX = 8192;
    const uint32_t low = uint32_t(BOX / 16 << 16 | (base & 0x3FFFF) >> 4) + (offset >> 4);
    return SWIZZLE << 62 | BAND / 16 << 32 | low;
}

enum Form { DENSE, SPARSE, FROM_REGISTERS };

template <int N>
struct Shape;

// Inline assembly takes no arrays, so each width's operand list extends the one before.
// clang-format off
#define WGMMA_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
    "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define WGMMA_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WGMMA_SUMS_16 WGMMA_EIGHT(0)
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_SUMS_32 WGMMA_SUMS_16, WGMMA_EIGHT(8)
#define WGMMA_NAMES_48 WGMMA_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WGMMA_SUMS_48 WGMMA_SUMS_32, WGMMA_EIGHT(16)
#define WGMMA_NAMES_64 WGMMA_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_SUMS_64 WGMMA_SUMS_48, WGMMA_EIGHT(24)
#define WGMMA_NAMES_80 WGMMA_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WGMMA_SUMS_80 WGMMA_SUMS_64, WGMMA_EIGHT(32)
#define WGMMA_NAMES_96 WGMMA_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_SUMS_96 WGMMA_SUMS_80, WGMMA_EIGHT(40)
#define WGMMA_NAMES_112 WGMMA_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WGMMA_SUMS_112 WGMMA_SUMS_96, WGMMA_EIGHT(48)
#define WGMMA_NAMES_128 WGMMA_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_SUMS_128 WGMMA_SUMS_112, WGMMA_EIGHT(56)
#define WGMMA_NAMES_144 WGMMA_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA_SUMS_144 WGMMA_SUMS_128, WGMMA_EIGHT(64)
#define WGMMA_NAMES_160 WGMMA_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA_SUMS_160 WGMMA_SUMS_144, WGMMA_EIGHT(72)
#define WGMMA_NAMES_176 WGMMA_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WGMMA_SUMS_176 WGMMA_SUMS_160, WGMMA_EIGHT(80)
#define WGMMA_NAMES_192 WGMMA_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_SUMS_192 WGMMA_SUMS_176, WGMMA_EIGHT(88)
#define WGMMA_NAMES_208 WGMMA_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WGMMA_SUMS_208 WGMMA_SUMS_192, WGMMA_EIGHT(96)
#define WGMMA_NAMES_224 WGMMA_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define WGMMA_SUMS_224 WGMMA_SUMS_208, WGMMA_EIGHT(104)
#define WGMMA_NAMES_240 WGMMA_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define WGMMA_SUMS_240 WGMMA_SUMS_224, WGMMA_EIGHT(112)
#define WGMMA_NAMES_256 WGMMA_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_SUMS_256 WGMMA_SUMS_240, WGMMA_EIGHT(120)

#define WGMMA_ISSUE(N, OPERATION, KEEP, OPERANDS)                                                 \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;\n"                            \
                 "wgmma.mma_async" OPERATION " {" WGMMA_NAMES_##N "}, " OPERANDS "; }"            \
                 : WGMMA_SUMS_##N                                                                 \
                 : "l"(a), "l"(b), "r"(int{keep}), "n"(A_FLAG), "n"(int{B_ACROSS}), "r"(held.x),  \
                   "r"(held.y), "r"(held.z), "r"(held.w))

#define WGMMA_16_BIT(N, TYPE, A, B, KEEP, FLAG, ACROSS, METADATA, HELD)                           \
    if constexpr (FORM == SPARSE)                                                                 \
        WGMMA_ISSUE(N, ".sp.sync.aligned.m64n" #N "k32.f32." TYPE "." TYPE, KEEP,                 \
                    A ", " B ", " METADATA ", " FLAG ", keep, 1, 1, 0, " ACROSS);                 \
    else if constexpr (FORM == FROM_REGISTERS)                                                    \
        WGMMA_ISSUE(N, ".sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE, KEEP,                    \
                    "{" HELD "}, " B ", keep, 1, 1, " ACROSS);                                    \
    else                                                                                          \
        WGMMA_ISSUE(N, ".sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE, KEEP,                    \
                    A ", " B ", keep, 1, 1, " FLAG ", " ACROSS)

// `sums = a * b + (keep ? sums : 0)` over 32 bytes of each row of `a`. `held` is a sparse product's
// metadata, or `a` itself. `A_FLAG` picks the metadata's half, or says that a dense `a` runs across K.
#define WGMMA_SHAPE(N, A, B, KEEP, FLAG, ACROSS, METADATA, HELD)                                  \
    template <>                                                                                   \
    struct Shape<N> {                                                                             \
        template <class T, Form FORM, int A_FLAG, bool B_ACROSS>                                  \
        static DEVICE void multiply(f32* sums, uint64_t a, uint64_t b, uint4 held, bool keep) {   \
            if constexpr (std::is_same_v<T, f16>) {                                               \
                WGMMA_16_BIT(N, "f16", A, B, KEEP, FLAG, ACROSS, METADATA, HELD);                 \
            } else if constexpr (std::is_same_v<T, bf16>) {                                       \
                WGMMA_16_BIT(N, "bf16", A, B, KEEP, FLAG, ACROSS, METADATA, HELD);                \
            } else {                                                                              \
                WGMMA_ISSUE(N, ".sync.aligned.m64n" #N "k8.f32.tf32.tf32", KEEP,                  \
                            A ", " B ", keep, 1, 1");                                             \
            }                                                                                     \
        }                                                                                         \
    };

WGMMA_SHAPE(16, "%8", "%9", "%10", "%11", "%12", "%13", "%13,%14,%15,%16")
WGMMA_SHAPE(32, "%16", "%17", "%18", "%19", "%20", "%21", "%21,%22,%23,%24")
WGMMA_SHAPE(48, "%24", "%25", "%26", "%27", "%28", "%29", "%29,%30,%31,%32")
WGMMA_SHAPE(64, "%32", "%33", "%34", "%35", "%36", "%37", "%37,%38,%39,%40")
WGMMA_SHAPE(80, "%40", "%41", "%42", "%43", "%44", "%45", "%45,%46,%47,%48")
WGMMA_SHAPE(96, "%48", "%49", "%50", "%51", "%52", "%53", "%53,%54,%55,%56")
WGMMA_SHAPE(112, "%56", "%57", "%58", "%59", "%60", "%61", "%61,%62,%63,%64")
WGMMA_SHAPE(128, "%64", "%65", "%66", "%67", "%68", "%69", "%69,%70,%71,%72")
WGMMA_SHAPE(144, "%72", "%73", "%74", "%75", "%76", "%77", "%77,%78,%79,%80")
WGMMA_SHAPE(160, "%80", "%81", "%82", "%83", "%84", "%85", "%85,%86,%87,%88")
WGMMA_SHAPE(176, "%88", "%89", "%90", "%91", "%92", "%93", "%93,%94,%95,%96")
WGMMA_SHAPE(192, "%96", "%97", "%98", "%99", "%100", "%101", "%101,%102,%103,%104")
WGMMA_SHAPE(208, "%104", "%105", "%106", "%107", "%108", "%109", "%109,%110,%111,%112")
WGMMA_SHAPE(224, "%112", "%113", "%114", "%115", "%116", "%117", "%117,%118,%119,%120")
WGMMA_SHAPE(240, "%120", "%121", "%122", "%123", "%124", "%125", "%125,%126,%127,%128")
WGMMA_SHAPE(256, "%128", "%129", "%130", "%131", "%132", "%133", "%133,%134,%135,%136")
// clang-format on

}  // namespace wgmma
