// Matmuls with a frozen weight matrix. They are batch-invariant: each input row is summed in one fixed order, so its
// result does not depend on the other rows.
#pragma once
#include "vectors.h"

// The weights are stored in panels, each for two SIMD vectors of output channels. A 32-bit lane holds one output
// channel's weights for consecutive inputs. The value of a Storage is the number of weights in a lane.
enum Storage { FLOAT32 = 1, BFLOAT16 = 2, INT8 = 4 };

struct Matrix {
    const Bits *panels;
    const float *input_gain, *output_gain, *bias;  // each may be null; the last two are in the panels' order
    long inputs, outputs, storage;
    long gated;  // a panel's first vector is the SiLU gate, and its second the up projection
    float eps;   // if it is above 0, the input is RMS-normed first
};

constexpr int TILE_ROWS = LANES == 8 ? 6 : 8;  // a tile's accumulators must fit in registers
constexpr long BLOCK_BYTES = 300000, MIN_BLOCK_ROWS = 48;  // a block of input rows should stay in the L2 cache
constexpr long PREFETCH_BYTES = 4096;

// Adds the dot product of two bfloat16 pairs to each lane of `sum`. AVX-512 BF16 does that in one instruction.
#if defined(__AVX512BF16__) && LANES == 16
#undef HAS_PAIRS
#define HAS_PAIRS 1
INLINE Floats add_pairs(Bits a, Bits b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else  // the tests define HAS_PAIRS, to run that path on any processor
INLINE Floats add_pairs(Bits a, Bits b, Floats sum) {
    sum = multiply_add((Floats)(a & 0xFFFF0000), (Floats)(b & 0xFFFF0000), sum);
    return multiply_add((Floats)(a << 16), (Floats)(b << 16), sum);
}
#endif
#ifndef HAS_PAIRS
#define HAS_PAIRS 0
#endif

template <int STORAGE> INLINE Floats unpack(Bits lanes, int which) {
    if (STORAGE == FLOAT32) return (Floats)lanes;
    if (STORAGE == BFLOAT16) return (Floats)(which ? lanes & 0xFFFF0000 : lanes << 16);
    return __builtin_convertvector((Ints)(lanes << (24 - 8 * which)) >> 24, Floats);
}

// The address of weights that will be needed soon. They are prefetched while the current ones are multiplied.
struct Prefetch {
    const char *at;
    long step;
};

// The microkernel, which multiplies ROWS input rows by one panel.
template <int STORAGE, int ROWS, class Input>
NOINLINE void tile(const Bits *panel, long steps, const Input *x, long stride, Prefetch ahead, Floats (*out)[2]) {
    Floats sums[ROWS][2] = {};
    for (const Bits *end = panel + 2 * steps; panel < end; panel += 2, x += STORAGE, ahead.at += ahead.step) {
        UNROLL for (int line = 0; line < 8 * LANES; line += 64) __builtin_prefetch(ahead.at + line, 0, 2);
        if constexpr (sizeof(Input) == 2) {
            UNROLL for (int row = 0; row < ROWS; row++) {
                uint32_t pair;
                std::memcpy(&pair, x + row * stride, sizeof pair);
                UNROLL for (int half : {0, 1}) sums[row][half] = add_pairs(panel[half], pair + Bits{}, sums[row][half]);
            }
        } else {
            UNROLL for (int which = 0; which < STORAGE; which++) {
                asm("" : "+r"(panel));  // forces a reload, which frees registers for the accumulators
                Floats first = unpack<STORAGE>(panel[0], which), second = unpack<STORAGE>(panel[1], which);
                UNROLL for (int row = 0; row < ROWS; row++) {
                    Floats input = splat(x[row * stride + which]);
                    sums[row][0] = multiply_add(first, input, sums[row][0]);
                    sums[row][1] = multiply_add(second, input, sums[row][1]);
                }
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// Calls the microkernel that was compiled for this number of rows.
template <int STORAGE, int ROWS = TILE_ROWS, class... Arguments> INLINE void tile_of(long rows, Arguments... rest) {
    if (rows == ROWS) return tile<STORAGE, ROWS>(rest...);
    if constexpr (ROWS > 1) tile_of<STORAGE, ROWS - 1>(rows, rest...);
}

// The prologue normalises and scales one input row, and pads it with zeros.
template <class T, class Input> INLINE void prologue(const Matrix &matrix, const T *x, Input *to, long stride) {
    float scale = matrix.eps > 0 ? inverse_rms(x, matrix.inputs, matrix.eps) : 1;
    for (long at = 0; at < stride; at += LANES) {
        long left = std::max(matrix.inputs - at, 0L);
        Floats some = load(x + at, left) * scale;
        store(to + at, matrix.input_gain ? some * load(matrix.input_gain + at, left) : some);
    }
}

// The epilogue applies the output scale, the bias, the gate and the residual to one row of a panel.
template <class T> INLINE void epilogue(const Matrix &matrix, long panel, Floats *sums, const T *residual, T *y) {
    for (int half : {0, 1}) {
        if (matrix.output_gain) sums[half] *= load(matrix.output_gain + (2 * panel + half) * LANES);
        if (matrix.bias) sums[half] += load(matrix.bias + (2 * panel + half) * LANES);
    }
    if (matrix.gated) sums[0] = silu(sums[0]) * sums[1];
    long vectors = matrix.gated ? 1 : 2;
    for (long half = 0, at = panel * vectors * LANES; half < vectors && at < matrix.outputs; half++, at += LANES) {
        long left = matrix.outputs - at;
        store(y + at, residual ? sums[half] + load(residual + at, left) : sums[half], left);
    }
}

template <int STORAGE, class Input, class T>
static void product(const Matrix &matrix, const T *x, const T *residual, T *y, long rows, int threads) {
    long steps = (matrix.inputs + STORAGE - 1) / STORAGE, panel_bytes = 2 * steps * sizeof(Bits);
    long per_panel = matrix.gated ? LANES : 2 * LANES, panels = (matrix.outputs + per_panel - 1) / per_panel;
    long stride = ((matrix.inputs + 15) / 16 | 1) * 16;  // an odd number of cache lines avoids set conflicts
    long most = std::max(BLOCK_BYTES / (stride * (long)sizeof(Input)), MIN_BLOCK_ROWS) / TILE_ROWS * TILE_ROWS;
    Input *inputs = scratch<Input>(std::min(rows, most) * stride);
#pragma omp parallel num_threads(threads) if (rows * matrix.inputs * matrix.outputs > MIN_PARALLEL)
    for (long first = 0; first < rows; first += most) {
        long count = std::min(most, rows - first), tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp for schedule(static)
        for (long row = 0; row < count; row++)
            prologue(matrix, x + (first + row) * matrix.inputs, inputs + row * stride, stride);
#pragma omp for schedule(guided)
        for (long panel = 0; panel < panels; panel++) {
            const Bits *weights = matrix.panels + panel * 2 * steps;
            // Each tile of this panel prefetches its share of the next panel.
            Prefetch ahead = {(const char *)weights + (tiles > 1 ? panel_bytes : PREFETCH_BYTES),
                              (long)(2 * sizeof(Bits) + tiles - 1) / tiles};
            for (long left = tiles, row = 0; left; left--, ahead.at += ahead.step * steps) {
                Floats sums[TILE_ROWS][2];
                long height = (count - row + left - 1) / left;
                tile_of<STORAGE>(height, weights, steps, (const Input *)inputs + row * stride, stride, ahead, sums);
                for (long each = 0; each < height; each++, row++) {
                    long at = (first + row) * matrix.outputs;
                    epilogue(matrix, panel, sums[each], residual ? residual + at : nullptr, y + at);
                }
            }
        }
    }
}

// y = x @ matrix.T + residual, for [rows, inputs] and [rows, outputs].
template <class T>
static void linear(const Matrix &matrix, const T *x, const T *residual, T *y, long rows, int threads) {
    if (matrix.storage == INT8) return product<INT8, float>(matrix, x, residual, y, rows, threads);
    if constexpr (sizeof(T) == 4)
        if (matrix.storage == FLOAT32) return product<FLOAT32, float>(matrix, x, residual, y, rows, threads);
    product<BFLOAT16, std::conditional_t<HAS_PAIRS, T, float>>(matrix, x, residual, y, rows, threads);
}
