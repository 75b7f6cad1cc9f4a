// Tree attention over the paged KV cache. Each query reads only the keys that it may see, in the order of its own text.
// So padding and the other nodes of a tree cost it no time and cannot change its rounding.
#pragma once
#include "threads.h"

constexpr long PAGE_TOKENS = 16;

// The place in a pool of the entry at this index of the sequence that has these pages.
INLINE long place_of(const int32_t *pages, unsigned long index) {
    return pages[index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS;
}

// Writes `k` and `v` to the cache, and attends from `q` into the contiguous `out`.
struct Attend {
    const void *q, *k, *v;  // [B, N, heads, d] and [B, N, G, d], with a stride from one token to the next
    void *out;
    void *pool;              // [layers, 2, G, capacity, d]
    const int32_t *pages;    // [B, table_width]
    const int64_t *lengths;  // [B] the number of committed tokens
    const bool *visible;     // [B, N, tail]: the mask over the uncommitted entries, whose last N are the new tokens
    const int64_t *widening; // [B, N] or null: the keys by which each query's window is longer than the layer's
    long groups, capacity, head_size, table_width, batch, nodes, tail;
    long q_stride, k_stride, v_stride, heads, layer;
    long window;  // 0 means full attention

    // The offset into a KV head of the entry at this index of a sequence.
    long offset(long sequence, long index) const { return place_of(pages + sequence * table_width, index) * head_size; }

    template <class T> void run(Thread &thread) const;
};

constexpr int MAX_HEADS = 3, KEYS_AT_ONCE = 4, VECTORS_AT_ONCE = 4;  // the accumulators fit in registers

// Within each group of four lanes, picks the lanes I, J, K and L of `a`, or of `b` for those from 4 up.
template <int I, int J, int K, int L> INLINE Floats pick(Floats a, Floats b) {
    constexpr int within[] = {I, J, K, L};
#ifdef __clang__  // it has no __builtin_shuffle, but finds the shuffle in this loop
    Floats picked;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        picked[lane] = (within[lane % 4] < 4 ? a : b)[lane / 4 * 4 + within[lane % 4] % 4];
    return picked;
#else
    Ints lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane / 4 * 4 + within[lane % 4] % 4 + within[lane % 4] / 4 * LANES;
    return __builtin_shuffle(a, b, lanes);
#endif
}

// The horizontal sums of four vectors. They are transposed as they are added, so that only one is left to fold.
INLINE Quad sums_of_four(const Floats *x) {
    Floats ab = pick<0, 4, 1, 5>(x[0], x[1]) + pick<2, 6, 3, 7>(x[0], x[1]);
    Floats cd = pick<0, 4, 1, 5>(x[2], x[3]) + pick<2, 6, 3, 7>(x[2], x[3]);
    return fold(pick<0, 1, 4, 5>(ab, cd) + pick<2, 3, 6, 7>(ab, cd));
}

// The cache entries that one query sees, as offsets into a KV head. The last one repeats to fill whole vectors.
struct VisibleKeys {
    const long *offsets;
    long count, padded;
    bool is_cold;  // no earlier query has brought them into the processor's caches
};

// Pages are too short for the processor's own prefetcher, so each loop fetches the entries that the next one reads.
template <class T> INLINE void prefetch(const T *entry, long count) {
    for (long at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(entry + at, 0, 2);
}

// The weighted sum of the values, for VECTORS vectors of channels in each of HEADS query heads.
template <int HEADS, int VECTORS, class T>
INLINE void weigh_values(const float *weights, const float *totals, const T *values, const T *next_keys,
                         VisibleKeys seen, T *out, long head_size) {
    Floats sums[HEADS][VECTORS] = {};
    for (long key = 0; key < seen.count; key++) {
        if (seen.is_cold) prefetch(next_keys + seen.offsets[key], VECTORS * LANES);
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
NOINLINE void attend_heads(const T *q, const T *keys, const T *values, const T *next_keys, VisibleKeys seen, T *out,
                           long head_size, Thread &thread) {
    float *queries = scratch<float>(HEADS * (head_size + seen.padded)), *scores = queries + HEADS * head_size;
    float totals[HEADS];
    for (long at = 0; at < HEADS * head_size; at += LANES) store(queries + at, load(q + at));
    for (long first = 0; first < seen.count; first += KEYS_AT_ONCE) {
        Floats sums[HEADS][KEYS_AT_ONCE] = {};
        if (seen.is_cold) {
            UNROLL for (int key = 0; key < KEYS_AT_ONCE; key++) {
                prefetch(values + seen.offsets[first + key], head_size);
                prefetch(keys + seen.offsets[std::min(first + key + PAGE_TOKENS, seen.count)], head_size);
            }
        } else {
            thread.prefetch_weights<4 * LINE_BYTES>();
        }
        for (long at = 0; at < head_size; at += LANES) {
            UNROLL for (int key = 0; key < KEYS_AT_ONCE; key++) {
                Floats part = load(keys + seen.offsets[first + key] + at);
                UNROLL for (int head = 0; head < HEADS; head++)
                    sums[head][key] = multiply_add(load(queries + head * head_size + at), part, sums[head][key]);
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
        weigh_values<HEADS, VECTORS_AT_ONCE>(scores, totals, values + at, next_keys + at, seen, out + at, head_size);
    for (; at < head_size; at += LANES)
        weigh_values<HEADS, 1>(scores, totals, values + at, next_keys + at, seen, out + at, head_size);
}

INLINE VisibleKeys visible_keys(const Attend &pass, long sequence, long node) {
    long window = pass.window;
    long length = pass.lengths[sequence], count = 0, *offsets = scratch<long>(length + pass.tail + LANES);
    const bool *visible = pass.visible + (sequence * pass.nodes + node) * pass.tail;
    if (window && pass.widening) window += pass.widening[sequence * pass.nodes + node];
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

template <class T> void Attend::run(Thread &thread) const {
    long size = head_size, per_group = heads / groups, queries = batch * groups * nodes;
    auto plane = [&](long side, long group) {
        return (T *)pool + ((2 * layer + side) * groups + group) * capacity * size;
    };
    for (auto [query, end] = thread.share(queries); query < end; query++) {
        long node = query % nodes, group = query / nodes % groups, sequence = query / nodes / groups;
        long token = sequence * nodes + node, at = offset(sequence, lengths[sequence] + tail - nodes + node);
        std::copy_n((const T *)k + token * k_stride + group * size, size, plane(0, group) + at);
        std::copy_n((const T *)v + token * v_stride + group * size, size, plane(1, group) + at);
    }
    thread.barrier();
    long last_group = -1;
    thread.each(queries, [&](long query, bool) {
        long node = query % nodes, group = query / nodes % groups, sequence = query / nodes / groups;
        long token = sequence * nodes + node;
        VisibleKeys seen = visible_keys(*this, sequence, node);
        seen.is_cold = std::exchange(last_group, query / nodes) != query / nodes;
        const T *next_keys = plane(0, std::min(group + 1, groups - 1));
        for (long head = group * per_group, left = per_group, some; left; head += some, left -= some) {
            some = left % MAX_HEADS == 1 && left > 1 ? 2 : std::min<long>(left, MAX_HEADS);
            (some == 1 ? attend_heads<1, T> : some == 2 ? attend_heads<2, T> : attend_heads<3, T>)(
                (const T *)q + token * q_stride + head * size, plane(0, group), plane(1, group), next_keys, seen,
                (T *)out + (token * heads + head) * size, size, thread);
            seen.is_cold = false;
        }
    });
}
