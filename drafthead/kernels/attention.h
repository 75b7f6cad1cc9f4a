// Tree attention over the paged KV cache. Each query reads only the keys that it may see, in the order of its own text.
// So padding and the other nodes of a tree cost it no time and cannot change its rounding.
#pragma once
#include "vectors.h"

constexpr long PAGE_TOKENS = 16;

struct Pass {
    char *pool;              // [layers, 2, G, capacity, d]
    const int32_t *pages;    // [B, table_width]
    const int64_t *lengths;  // [B] the number of committed tokens
    const bool *visible;     // [B, N, tail]: the mask over the uncommitted entries, whose last N are the new tokens
    long groups, capacity, head_size, table_width, batch, nodes, tail;

    // The offset into a KV head of the entry at this index of a sequence.
    long offset(long sequence, unsigned long index) const {
        return (pages[sequence * table_width + index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS) * head_size;
    }
};

constexpr int MAX_HEADS = 3, KEYS_AT_ONCE = 4, VECTORS_AT_ONCE = 4;  // the accumulators fit in registers

// The horizontal sums of four vectors.
INLINE Quad sums_of_four(const Floats *x) {
    Quad a = fold(x[0]), b = fold(x[1]), c = fold(x[2]), d = fold(x[3]);
    Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
    Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
    return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

// The cache entries that one query sees, as offsets into a KV head. The last one repeats to fill whole vectors.
struct VisibleKeys {
    const long *offsets;
    long count, padded;
};

// The weighted sum of the values, for VECTORS vectors of channels in each of HEADS query heads.
template <int HEADS, int VECTORS, class T>
INLINE void weigh_values(const float *weights, const float *totals, const T *values, VisibleKeys seen, T *out,
                         long head_size) {
    Floats sums[HEADS][VECTORS] = {};
    for (long key = 0; key < seen.count; key++) {
        UNROLL for (int part = 0; part < VECTORS; part++) {
            Floats value = load(values + seen.offsets[key] + part * LANES);
            UNROLL for (int head = 0; head < HEADS; head++)
                sums[head][part] = multiply_add(splat(weights[head * seen.padded + key]), value, sums[head][part]);
        }
    }
    UNROLL for (int head = 0; head < HEADS; head++)
        UNROLL for (int part = 0; part < VECTORS; part++)
            store(out + head * head_size + part * LANES, sums[head][part] / totals[head]);
}

// Replaces the scores with their unnormalised softmax weights, and returns the sum of those.
INLINE float softmax(float *scores, VisibleKeys seen, float scale) {
    std::fill(scores + seen.count, scores + seen.padded, -INFINITY);
    Floats most = splat(-INFINITY), total = {};
    for (long key = 0; key < seen.padded; key += LANES) most = larger(most, load(scores + key));
    most = splat(largest(most));
    for (long key = 0; key < seen.padded; key += LANES) {
        Floats weights = exponential(larger(splat(-60), (load(scores + key) - most) * scale));  // avoids subnormals
        store(scores + key, weights);
        total += weights;
    }
    return sum(total);
}

// One token's attention, for HEADS query heads that share a KV head.
template <int HEADS, class T>
NOINLINE void attend_heads(const T *q, const T *keys, const T *values, VisibleKeys seen, T *out, long head_size) {
    float *scores = scratch<float>(HEADS * seen.padded), totals[HEADS];
    for (long first = 0; first < seen.count; first += KEYS_AT_ONCE) {
        Floats sums[HEADS][KEYS_AT_ONCE] = {};
        for (long at = 0; at < head_size; at += LANES) {
            UNROLL for (int key = 0; key < KEYS_AT_ONCE; key++) {
                Floats part = load(keys + seen.offsets[first + key] + at);
                UNROLL for (int head = 0; head < HEADS; head++)
                    sums[head][key] = multiply_add(load(q + head * head_size + at), part, sums[head][key]);
            }
        }
        UNROLL for (int head = 0; head < HEADS; head++) {
            Quad four = sums_of_four(sums[head]);
            std::memcpy(scores + head * seen.padded + first, &four, sizeof four);
        }
    }
    for (int head = 0; head < HEADS; head++)
        totals[head] = softmax(scores + head * seen.padded, seen, 1 / std::sqrt((float)head_size));
    long at = 0;
    for (; at + VECTORS_AT_ONCE * LANES <= head_size; at += VECTORS_AT_ONCE * LANES)
        weigh_values<HEADS, VECTORS_AT_ONCE>(scores, totals, values + at, seen, out + at, head_size);
    for (; at < head_size; at += LANES) weigh_values<HEADS, 1>(scores, totals, values + at, seen, out + at, head_size);
}

INLINE VisibleKeys visible_keys(const Pass &pass, long sequence, long node, long window) {
    long length = pass.lengths[sequence], count = 0, *offsets = scratch<long>(length + pass.tail + LANES);
    const bool *visible = pass.visible + (sequence * pass.nodes + node) * pass.tail;
    for (long row = window ? std::max(length - window, 0L) : 0; row < length;) {
        long offset = pass.offset(sequence, row), end = std::min((row / PAGE_TOKENS + 1) * PAGE_TOKENS, length);
        for (long step = pass.head_size; row < end; row++, offset += step) offsets[count++] = offset;
    }
    for (long row = 0; row < pass.tail; row++)
        if (visible[row]) offsets[count++] = pass.offset(sequence, length + row);
    std::fill_n(offsets + count, LANES, count ? offsets[count - 1] : 0);
    long first = window ? std::max(count - window, 0L) : 0;
    return {offsets + first, count - first, (count - first + LANES - 1) / LANES * LANES};
}

// A tensor [B, N, heads, d] with `stride` elements from one token to the next.
template <class T> struct Heads {
    const T *at;
    long stride;
};

// Writes `k` and `v` to the cache, and attends from `q` into the contiguous `out`. A window of 0 means full attention.
template <class T>
static void attend(const Pass &pass, long layer, long window, long heads, Heads<T> q, Heads<T> k, Heads<T> v, T *out,
                   int threads) {
    long size = pass.head_size, per_group = heads / pass.groups, queries = pass.batch * pass.groups * pass.nodes;
    auto plane = [&](long side, long group) {
        return (T *)pass.pool + ((2 * layer + side) * pass.groups + group) * pass.capacity * size;
    };
    long work = queries * per_group * size * (pass.lengths[0] + pass.tail);
#pragma omp parallel num_threads(threads) if (work > MIN_PARALLEL / 4)
    {
#pragma omp for schedule(static)
        for (long query = 0; query < queries; query++) {
            long node = query % pass.nodes, group = query / pass.nodes % pass.groups;
            long sequence = query / pass.nodes / pass.groups, token = sequence * pass.nodes + node;
            long offset = pass.offset(sequence, pass.lengths[sequence] + pass.tail - pass.nodes + node);
            std::copy_n(k.at + token * k.stride + group * size, size, plane(0, group) + offset);
            std::copy_n(v.at + token * v.stride + group * size, size, plane(1, group) + offset);
        }
#pragma omp for schedule(guided) nowait
        for (long query = 0; query < queries; query++) {
            long node = query % pass.nodes, group = query / pass.nodes % pass.groups;
            long sequence = query / pass.nodes / pass.groups, token = sequence * pass.nodes + node;
            VisibleKeys seen = visible_keys(pass, sequence, node, window);
            for (long head = group * per_group, left = per_group, some; left; head += some, left -= some) {
                some = left % MAX_HEADS == 1 && left > 1 ? 2 : std::min<long>(left, MAX_HEADS);
                (some == 1 ? attend_heads<1, T> : some == 2 ? attend_heads<2, T> : attend_heads<3, T>)(
                    q.at + token * q.stride + head * size, plane(0, group), plane(1, group), seen,
                    out + (token * heads + head) * size, size);
            }
        }
    }
}
