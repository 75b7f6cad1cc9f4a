// Row-wise kernels, for each of which PyTorch needs several small operators or a sort.
#pragma once
#include "threads.h"

// The rows take the `gain_rows` rows of `gains` in turn. The gains are float32, unless `half_gain`.
struct RmsNorm {
    const void *x, *gains;
    void *y;
    long half_gain, rows, gain_rows, width;
    double eps;

    template <class T> void run(Thread &thread) const {
        for (auto [row, end] = thread.share(rows); row < end; row++) {
            const T *from = (const T *)x + row * width;
            float scale = inverse_rms(from, width, eps);
            for (long at = 0, left = width, place = row % gain_rows * width; left > 0; at += LANES, left -= LANES) {
                Floats gain = half_gain ? load((const bfloat16 *)gains + place + at, left)
                                        : load((const float *)gains + place + at, left);
                store((T *)y + row * width + at, load(from + at, left) * scale * gain, left);
            }
        }
    }
};

// y = a + b, a * sigmoid(b) or silu(a) * b. Both inputs have `stride` elements from one row to the next.
struct Pairwise {
    enum { ADD, SIGMOID_GATE, SILU_GATE };
    const void *a, *b;
    void *y;
    long operation, rows, width, stride;

    template <class T> void run(Thread &thread) const {
        for (auto [row, end] = thread.share(rows); row < end; row++)
            for (long at = 0, left = width; left > 0; at += LANES, left -= LANES) {
                Floats p = load((const T *)a + row * stride + at, left);
                Floats q = load((const T *)b + row * stride + at, left);
                p = operation == ADD ? p + q : operation == SILU_GATE ? silu(p) * q : p / (1 + exponential(-q));
                store((T *)y + row * width + at, p, left);
            }
    }
};

// The [tokens, size] cosines and sines of RoPE. The first half of the frequencies is the second half negated.
struct Angles {
    const int64_t *positions;
    const float *frequencies;
    void *cos, *sin;
    long tokens, size;
    double scale;

    template <class T> void run(Thread &thread) const {
        float *cosines = scratch<float>(2 * size), *sines = cosines + size;
        for (auto [token, end] = thread.share(tokens); token < end; token++) {
            for (long low = 0, high = size / 2; high < size; low++, high++) {
                float angle = positions[token] * frequencies[high];
                cosines[low] = cosines[high] = std::cos(angle) * (float)scale;
                sines[low] = -(sines[high] = std::sin(angle) * (float)scale);
            }
            convert(cosines, (T *)cos + token * size, size), convert(sines, (T *)sin + token * size, size);
        }
    }
};

// Applies rotate-half RoPE to [tokens, heads, size], into the contiguous `y`. The first half of `sin` comes negated.
struct Rotate {
    const void *x, *cos, *sin;
    void *y;
    long stride, tokens, heads, size;

    template <class T> void run(Thread &thread) const {
        for (auto [each, end] = thread.share(tokens * heads); each < end; each++) {
            long token = each / heads;
            const T *head = (const T *)x + token * stride + each % heads * size;
            const T *c = (const T *)cos + token * size, *s = (const T *)sin + token * size;
            T *to = (T *)y + each * size;
            for (long at = 0, other = size / 2, left = other; left > 0; at += LANES, other += LANES, left -= LANES) {
                Floats low = load(head + at, left), high = load(head + other, left);
                store(to + at, low * load(c + at, left) + high * load(s + at, left), left);
                store(to + other, high * load(c + other, left) + low * load(s + other, left), left);
            }
            thread.prefetch_weights<4 * LINE_BYTES>();
        }
    }
};

// MurmurHash3's finaliser.
INLINE Bits scramble(Bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// Computes the same noise as `_gumbel` in sampling.py, for one key of two words.
static void gumbel(const uint32_t *key, const uint32_t *tokens, float *noise, long width) {
    for (long at = 0; at < width; at += LANES) {
        Bits bits = scramble(scramble((Bits)load((const float *)tokens + at, width - at) + key[0]) ^ key[1]);
        Floats u = (__builtin_convertvector((Ints)bits & 0x7FFFFFFF, Floats) + 0.5f) * 0x1p-31f;
        u = u < 1 - 0x1p-24f ? u : splat(1 - 0x1p-24f);
        Floats exponential_draw = u < 0.25f ? log_of_ratio(u / (2 - u)) : -logarithm(1 - u);
        store(noise + at, -logarithm(exponential_draw), width - at);
    }
}

// y = x + temperature * noise, or minus infinity where x is below the floor.
static void perturb(const float *x, const float *noise, float temperature, float floor, float *y, long width) {
    for (long at = 0; at < width; at += LANES) {
        Floats logits = load(x + at, width - at);
        Floats scores = multiply_add(load(noise + at, width - at), splat(temperature), logits);
        store(y + at, logits < floor ? splat(-INFINITY) : scores, width - at);
    }
}

// The `nodes` rows of `x` that belong to one key share its noise. `floors` may be null.
struct Perturb {
    const float *x, *temperatures;
    const uint32_t *keys, *tokens;
    const float *floors;
    float *y;
    long count, nodes, width;

    template <class> void run(Thread &thread) const {
        // Rows are split too, since one sequence is the usual batch.
        auto [first, end] = thread.share(width);
        float *noise = scratch<float>(width);
        for (long key = 0; key < count; key++) {
            if (temperatures[key] > 0) gumbel(keys + 2 * key, tokens + first, noise, end - first);
            else std::fill_n(noise, end - first, 0);
            for (long row = key * nodes, at = row * width + first; row < (key + 1) * nodes; row++, at += width)
                perturb(x + at, noise, temperatures[key], floors ? floors[row] : -INFINITY, y + at, end - first);
        }
    }
};

// Top-k of a row by insertion sort. Ties go to the lower index, and as in PyTorch, NaN counts as the largest value.
static void top(const float *row, long width, long count, float *values, int64_t *indices) {
    auto beats = [](float a, float b) { return b == b && !(a <= b); };
    for (long first = 0, kept = 0; first < width; first += LANES) {
        if (kept == count && !any(~(load(row + first, width - first) <= values[count - 1]))) continue;
        for (long at = first; at < std::min(first + LANES, width); at++) {
            if (kept == count && !beats(row[at], values[count - 1])) continue;
            long rank = kept < count ? kept++ : count - 1;
            for (; rank && beats(row[at], values[rank - 1]); rank--)
                values[rank] = values[rank - 1], indices[rank] = indices[rank - 1];
            values[rank] = row[at], indices[rank] = at;
        }
    }
}

// Returns logsumexp(scale * row) - scale * most, where `most` is the row's maximum.
static float log_total(const float *row, long width, float most, float scale) {
    Floats total = {};
    long at = 0;
    for (; at + LANES <= width; at += LANES) total += exponential((load(row + at) - most) * scale);
    for (; at < width; at++) total[0] += std::exp((row[at] - most) * scale);
    return std::log(sum(total));
}

// With a `sharpness` above 0, the values become those of log_softmax(sharpness * x).
struct Top {
    const float *x;
    float *values;
    int64_t *indices;
    long rows, width, count;
    double sharpness;

    template <class> void run(Thread &thread) const {
        for (auto [row, end] = thread.share(rows); row < end; row++) {
            float *best = values + row * count, scale = sharpness;
            top(x + row * width, width, count, best, indices + row * count);
            if (scale <= 0) continue;
            float most = best[0], total = log_total(x + row * width, width, most, scale);
            for (long rank = 0; rank < count; rank++) best[rank] = (best[rank] - most) * scale - total;
        }
    }
};
