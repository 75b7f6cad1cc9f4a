// Matmuls with a frozen weight matrix. They are batch-invariant: each input row is summed in one fixed order, so its
// result does not depend on the other rows.
#pragma once
#include "quantized.h"

// The weights are stored in panels, each for two SIMD vectors of output channels. In float32 and bfloat16, a 32-bit
// lane holds one channel's weights for one input, or for two consecutive ones.
struct Matrix {
    long type, inputs, outputs;
    long gated;  // a panel's first vector is the SiLU gate, and its second the up projection

    bool is_quantized() const { return type != F32 && type != BF16; }
    long panel_outputs() const { return gated ? LANES : PANEL; }
    long panels() const { return (outputs + panel_outputs() - 1) / panel_outputs(); }

    long panel_bytes() const {
        long bytes = (type == BF16 ? (inputs + 1) / 2 : inputs) * 4 * PANEL;
        with_type(type, [&](auto TYPE) {
            bytes = (inputs + format_of(TYPE).weights - 1) / format_of(TYPE).weights * sizeof(PanelBlock<TYPE>);
        });
        return bytes;
    }
};

// Copies `rows` rows of `row_bytes` into the panels, as the matrix's rows from `first` on. Gate rows precede up rows.
struct Pack {
    const uint8_t *from;
    char *panels;
    Matrix matrix;
    long first, rows, row_bytes;

    template <class> void run(Thread &thread) const {
        long panel_bytes = matrix.panel_bytes(), height = matrix.panel_outputs();
        for (auto [row, end] = thread.share(rows); row < end; row++) {
            long output = (first + row) % matrix.outputs;
            long channel = output % height + (first + row) / matrix.outputs * LANES;
            const uint8_t *source = from + row * row_bytes;
            char *panel = panels + output / height * panel_bytes;
            if (!matrix.is_quantized()) {
                uint32_t *to = (uint32_t *)panel + channel;
                for (long words = row_bytes / 4; words--; source += 4, to += PANEL) std::memcpy(to, source, 4);
                if (row_bytes % 4) *to = source[0] | source[1] << 8;
            }
            with_type(matrix.type, [&](auto TYPE) {
                auto *block = (PanelBlock<TYPE> *)panel;
                for (long at = 0; at < row_bytes; at += format_of(TYPE).file_bytes)
                    block++->write(channel, source + at);
            });
        }
    }
};

constexpr int TILE_ROWS = REGISTERS == 16 ? 6 : 10;  // a tile's accumulators must fit in registers
constexpr long BLOCK_BYTES = 300000, MIN_BLOCK_ROWS = 48;  // a block of input rows should stay in the L2 cache
constexpr long MAX_QUANTIZED_ROWS = 96;  // their sums should stay in the L1 cache
constexpr long MAX_OWN_FLOAT_ROWS = 32, MAX_OWN_QUANTIZED_ROWS = 16;  // that all threads prepare, counting each copy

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

// The microkernel, which multiplies ROWS input rows by one panel. The prefetcher moves `step` bytes for each step.
template <Type TYPE, int ROWS, class Input>
NOINLINE void tile(const Bits *panel, long steps, const Input *x, long stride, Prefetcher &prefetcher, long step,
                   Floats (*out)[2]) {
    constexpr int PER_LANE = TYPE == BF16 ? 2 : 1;
    Floats sums[ROWS][2] = {};
    Prefetcher ahead = prefetcher;
    for (const Bits *end = panel + 2 * steps; panel < end; panel += 2, x += PER_LANE) {
        ahead.fetch<2 * sizeof(Bits)>(step);
        if constexpr (sizeof(Input) == 2) {
            UNROLL for (int row = 0; row < ROWS; row++) {
                uint32_t pair;
                std::memcpy(&pair, x + row * stride, sizeof pair);
                UNROLL for (int half : {0, 1}) sums[row][half] = add_pairs(panel[half], pair + Bits{}, sums[row][half]);
            }
        } else {
            UNROLL for (int which = 0; which < PER_LANE; which++) {
                asm("" : "+r"(panel));  // forces a reload, which frees registers for the accumulators
                auto unpack = [&](Bits lanes) {
                    return (Floats)(TYPE == F32 ? lanes : which ? lanes & 0xFFFF0000 : lanes << 16);
                };
                Floats first = unpack(panel[0]), second = unpack(panel[1]);
                UNROLL for (int row = 0; row < ROWS; row++) {
                    Floats input = splat(x[row * stride + which]);
                    sums[row][0] = multiply_add(first, input, sums[row][0]);
                    sums[row][1] = multiply_add(second, input, sums[row][1]);
                }
            }
        }
    }
    prefetcher = ahead;
    UNROLL for (int row = 0; row < ROWS; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// Calls the microkernel that was compiled for this number of rows.
template <Type TYPE, int ROWS = TILE_ROWS, class... Arguments> INLINE void tile_of(long rows, Arguments &&...rest) {
    if (rows == ROWS) return tile<TYPE, ROWS>(rest...);
    if constexpr (ROWS > 1) tile_of<TYPE, ROWS - 1>(rows, rest...);
}

// y = x @ matrix.T + bias + residual, for [rows, inputs] and [rows, outputs].
struct Linear {
    const void *x, *residual;
    void *y;
    const char *weights;
    const float *gain, *bias;  // like `residual`, each may be null; the bias is in the panels' order
    Matrix matrix;
    long rows;
    double eps;  // if it is above 0, the input is RMS-normed before the gain

    long groups() const { return (matrix.inputs + PART - 1) / PART * 2; }
    long stride() const { return ((matrix.inputs + 15) / 16 | 1) * 16; }  // an odd number of lines avoids set conflicts
    long row_bytes() const { return matrix.is_quantized() ? groups() * sizeof(InputGroup) : stride() * sizeof(float); }

    // The rows are multiplied in blocks of this many, each by all the weights.
    long block_rows() const {
        long most = std::max(BLOCK_BYTES / row_bytes(), MIN_BLOCK_ROWS) / TILE_ROWS * TILE_ROWS;
        if (matrix.is_quantized()) most = std::min(most, MAX_QUANTIZED_ROWS);
        long blocks = std::max((rows + most - 1) / most, 1L);
        return (rows + blocks - 1) / blocks;
    }

    long shared_bytes() const { return block_rows() * row_bytes(); }

    // Lists the weights that the thread will read, in order. It must match `run`.
    void list_weights(const Thread &thread, std::vector<Range> &ranges) const {
        auto [first, end] = thread.share(matrix.panels());
        uintptr_t start = (uintptr_t)weights, bytes = matrix.panel_bytes();
        for (long row = 0; row < rows && first < end; row += block_rows())
            ranges.push_back({start + first * bytes, start + end * bytes});
    }

    template <class T> void run(Thread &thread) const {
        typedef std::conditional_t<HAS_PAIRS, T, float> PairedInput;
        for (long first = 0, most = block_rows(); first < rows; first += most) {
            long count = std::min(most, rows - first);
            if (first) thread.barrier();
            if (matrix.is_quantized()) quantized_block<T>(thread, first, count);
            else if (matrix.type == BF16) float_block<BF16, PairedInput, T>(thread, first, count);
            else float_block<F32, float, T>(thread, first, count);
        }
    }

    // The prologue normalises and scales an input row. This gives one vector of it, padded with zeros.
    template <class T> float scale_of(const T *row) const { return eps > 0 ? inverse_rms(row, matrix.inputs, eps) : 1; }

    template <class T> Floats prologue(const T *row, float scale, long at) const {
        long left = std::max(matrix.inputs - at, 0L);
        Floats some = load(row + at, left) * scale;
        return gain ? some * load(gain + at, left) : some;
    }

    // The epilogue applies the bias, the gate and the residual to some rows of a panel.
    template <class T> void epilogue(long panel, Floats (*sums)[2], long first, long count) const {
        long column = panel * matrix.panel_outputs();
        for (long row = 0, at = first * matrix.outputs + column; row < count; row++, at += matrix.outputs) {
            Floats both[] = {sums[row][0], sums[row][1]};
            if (bias) both[0] += load(bias + panel * PANEL), both[1] += load(bias + panel * PANEL + LANES);
            if (matrix.gated) both[0] = silu(both[0]) * both[1];
            UNROLL for (int half : {0, 1}) {
                long left = matrix.outputs - column - half * LANES, place = at + half * LANES;
                if (left <= 0 || (half && matrix.gated)) break;
                if (residual) both[half] += load((const T *)residual + place, left);
                store((T *)y + place, both[half], left);
            }
        }
    }

    // Another core may have read these lines last, and takes long to hand them over.
    template <class T> void prefetch_outputs(long panel, long first, long count) const {
        for (long row = first; row < first + count; row++)
            for (long at = 0; at < matrix.panel_outputs(); at += LINE_BYTES / sizeof(T)) {
                long place = row * matrix.outputs + panel * matrix.panel_outputs() + at;
                __builtin_prefetch((T *)y + place, 1);
                if (residual) __builtin_prefetch((const T *)residual + place);
            }
    }

    // For a few rows, each thread runs the whole prologue into memory of its own, which is faster than sharing it.
    template <class Input> std::pair<Input *, bool> input_buffer(Thread &thread, long count, long most_own) const {
        if (count * thread.count > most_own) return {(Input *)thread.team.shared, true};
        return {(Input *)scratch<Floats>(count * row_bytes() / sizeof(Floats) + 1), false};
    }

    // Calls `multiply(panel, its weights, prefetcher, is_far_ahead)` for each panel that this thread takes.
    template <class Multiply> void for_panels(Thread &thread, Multiply multiply) const {
        long bytes = matrix.panel_bytes();
        auto [first, end] = thread.share(matrix.panels());
        const Range *own = thread.reading;
        thread.each(matrix.panels(), [&, first = first](long panel, bool is_own) {
            const char *start = weights + panel * bytes;
            if (!is_own) {
                Range borrowed[] = {{(uintptr_t)start, UINTPTR_MAX}};
                Prefetcher ahead = {(uintptr_t)start + LEAST_LEAD, borrowed};
                return multiply(panel, start, ahead, false);
            }
            Prefetcher &ahead = thread.ahead;
            long position = own->position + (panel - first) * bytes;
            if (ahead.position() < position) ahead = {(uintptr_t)start, own};
            while (ahead.position() < position + LEAST_LEAD) ahead.fetch<4 * LINE_BYTES>(4 * LINE_BYTES);
            multiply(panel, start, ahead, ahead.position() > position + LEAST_LEAD + bytes / 2);
        });
        thread.reading += first < end;
        if (thread.ahead.range < thread.reading) thread.ahead = {thread.reading->begin, thread.reading};
    }

    template <Type TYPE, class Input, class T> void float_block(Thread &thread, long first, long count) const {
        auto [inputs, is_shared] = input_buffer<Input>(thread, count, MAX_OWN_FLOAT_ROWS);
        long width = stride(), steps = matrix.panel_bytes() / (2 * sizeof(Bits));
        for (auto [row, end] = is_shared ? thread.share(count) : Span{0, count}; row < end; row++) {
            const T *from = (const T *)x + (first + row) * matrix.inputs;
            float scale = scale_of(from);
            for (long at = 0; at < width; at += LANES) store(inputs + row * width + at, prologue(from, scale, at));
        }
        if (is_shared) thread.barrier();
        long tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
        for_panels(thread, [&, inputs = inputs](long panel, const char *start, Prefetcher &ahead, bool is_far_ahead) {
            // Each tile prefetches its share of the next panel.
            long step = std::max((2 * (long)sizeof(Bits) >> is_far_ahead) / tiles, 1L);
            for (long left = tiles, row = 0, height; left; left--, row += height) {
                Floats sums[TILE_ROWS][2];
                height = (count - row + left - 1) / left;
                prefetch_outputs<T>(panel, first + row, height);
                const Input *some = inputs + row * width;
                tile_of<TYPE>(height, (const Bits *)start, steps, some, width, ahead, step, sums);
                epilogue<T>(panel, sums, first + row, height);
            }
        });
    }

    template <class T> void quantized_block(Thread &thread, long first, long count) const {
        auto [inputs, is_shared] = input_buffer<InputGroup>(thread, count, MAX_OWN_QUANTIZED_ROWS);
        Format format = format_of((Type)matrix.type);
        float scales[MAX_QUANTIZED_ROWS];
        const T *from = (const T *)x + first * matrix.inputs;
        for (long row = 0; row < count; row++) scales[row] = scale_of(from + row * matrix.inputs);
        for (auto [group, end] = is_shared ? thread.share(groups()) : Span{0, groups()}; group < end; group++)
            for (long row = 0; row < count; row++) {
                Floats some[GROUP / LANES];
                UNROLL for (int at = 0; at < GROUP / LANES; at++)
                    some[at] = prologue(from + row * matrix.inputs, scales[row], group * GROUP + at * LANES);
                inputs[group * count + row] = round_inputs(some, format);
                thread.prefetch_weights<2 * LINE_BYTES>();
            }
        if (is_shared) thread.barrier();
        decltype(&quantized_panel<Q8_0>) microkernel = nullptr;
        with_type(matrix.type, [&](auto TYPE) { microkernel = quantized_panel<TYPE>; });
        for_panels(thread, [&, inputs = inputs](long panel, const char *start, Prefetcher &ahead, bool is_far_ahead) {
            Floats sums[MAX_QUANTIZED_ROWS][2];
            prefetch_outputs<T>(panel, first, count);
            microkernel(start, matrix.inputs, inputs, count, ahead, is_far_ahead, sums);
            epilogue<T>(panel, sums, first, count);
        });
    }
};
