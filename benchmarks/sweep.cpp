// The least that a pass can cost: a few rows times bfloat16 weights that lie in one piece, with nothing between them.
#include "vectors.h"

constexpr long ROWS = 5, STEPS = 288, PANEL_BYTES = 2 * STEPS * sizeof(Bits);

struct Sweep {
    const char *weights;
    long panels;
    int (*thread_index)(), (*thread_count)();
};

static void sweep_share(void *argument) {
    auto [weights, panels, thread_index, thread_count] = *(Sweep *)argument;
    std::vector<float> x(2 * STEPS * ROWS, 1);
    long end = panels * (thread_index() + 1) / thread_count();
    for (long panel = panels * thread_index() / thread_count(); panel < end; panel++) {
        Floats sums[ROWS][2] = {};
        auto *at = (const Bits *)(weights + panel * PANEL_BYTES);
        for (const float *input = x.data(); input < x.data() + x.size(); at += 2) {
            UNROLL for (int line = 0; line < 8 * LANES; line += 64) __builtin_prefetch((char *)at + 4096 + line, 0, 2);
            UNROLL for (int which : {0, 1})
                UNROLL for (int row = 0; row < ROWS; row++, input++)
                    UNROLL for (int half : {0, 1}) {
                        Floats weight = (Floats)(which ? at[half] & 0xFFFF0000 : at[half] << 16);
                        sums[row][half] = multiply_add(weight, splat(*input), sums[row][half]);
                    }
        }
        Floats total = {};
        UNROLL for (int row = 0; row < ROWS; row++) total += sums[row][0] + sums[row][1];
        asm volatile("" : : "r"(&total) : "memory");  // or the compiler would leave the work out
    }
}

struct OpenMp {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_index)(), (*thread_count)();
};

extern "C" void sweep(const char *weights, long bytes, const OpenMp *openmp, long threads) {
    Sweep work = {weights, bytes / PANEL_BYTES, openmp->thread_index, openmp->thread_count};
    openmp->parallel(sweep_share, &work, threads, 0);
}
