// Row-wise kernels, for each of which PyTorch needs several small operators or a sort.
#pragma once
#include "vectors.h"

// The rows take the `gain_rows` rows of `gains` in turn.
template <class T, class Gain>
static void rms_norm(const T *x, const Gain *gains, T *y, long rows, long gain_rows, long width, float eps) {
    for (long row = 0; row < rows; row++, x += width, y += width) {
        const Gain *gain = gains + row % gain_rows * width;
        float scale = inverse_rms(x, width, eps);
        for (long at = 0; at < width; at += LANES)
            store(y + at, load(x + at, width - at) * scale * load(gain + at, width - at), width - at);
    }
}

template <class T> static void sigmoid_gate(const T *x, const T *gate, T *y, long count) {
    for (long at = 0, left = count; left > 0; at += LANES, left -= LANES)
        store(y + at, load(x + at, left) / (1 + exponential(-load(gate + at, left))), left);
}

// Applies rotate-half RoPE to [tokens, heads, size], into the contiguous `y`. The first half of `sin` comes negated.
template <class T>
static void rotate(const T *x, long stride, const T *cos, const T *sin, T *y, long tokens, long heads, long size) {
    for (; tokens--; x += stride, cos += size, sin += size) {
        for (const T *head = x; head < x + heads * size; head += size, y += size) {
            for (long at = 0, other = size / 2, left = other; left > 0; at += LANES, other += LANES, left -= LANES) {
                Floats low = load(head + at, left), high = load(head + other, left);
                store(y + at, low * load(cos + at, left) + high * load(sin + at, left), left);
                store(y + other, high * load(cos + other, left) + low * load(sin + other, left), left);
            }
        }
    }
}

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

INLINE bool any(Ints flags) {
    uint64_t words[LANES / 2], all = 0;
    std::memcpy(words, &flags, sizeof flags);
    UNROLL for (uint64_t word : words) all |= word;
    return all;
}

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
