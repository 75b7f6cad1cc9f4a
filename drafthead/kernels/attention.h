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
constexpr long KEY_BLOCK = 32, TILE_HEADS = 32;  // a block of keys and a tile's queries fit in the L1 cache
constexpr long KEYS_AHEAD = 2 * KEY_BLOCK;      // which covers the latency of memory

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

// The cache entries that one token sees, as offsets into a KV head. Whole blocks of committed ones are in a list that
// a tile shares. The token's own list has the rest, and repeats the last to fill a step of `score`.
struct VisibleKeys {
    const long *shared, *own;
    long count, shared_count;

    const long *from(long key) const { return key < shared_count ? shared + key : own + (key - shared_count); }
    long in_block(long first) const { return std::min(count - first, KEY_BLOCK); }
};

// Up to MAX_HEADS query heads of one token. Each has a row of `queries`, of `scores` and of `sums`.
struct Heads {
    VisibleKeys seen;
    long count, out_index, score_stride;
    float *queries, *scores, *sums;
    float totals[MAX_HEADS];
};

// Pages are too short for the processor's own prefetcher, so the loop over one block fetches entries of a later one.
template <class T> struct Upcoming {
    const T *plane;
    const long *offsets;
    long count;

    __attribute__((always_inline)) void prefetch(long index, long first_channel, long channels) const {
        if (index >= count) return;
        const T *entry = plane + offsets[index] + first_channel;
        for (long at = 0; at < channels; at += LINE_BYTES / sizeof(T)) __builtin_prefetch(entry + at, 0, 2);
    }
};

// The products of the queries with one block of keys.
template <int HEADS, class T>
NOINLINE void score(const Heads &heads, const T *keys, long first, long head_size, Upcoming<T> next) {
    const long *offsets = heads.seen.from(first), count = heads.seen.in_block(first), stride = heads.score_stride;
    const float *queries = heads.queries;
    float *scores = heads.scores + first;
    for (long done = 0; done < count; done += KEYS_AT_ONCE) {
        if (done < next.count)
            UNROLL for (int key = 0; key < KEYS_AT_ONCE; key++) next.prefetch(done + key, 0, head_size);
        Floats sums[HEADS][KEYS_AT_ONCE] = {};
        for (long at = 0; at < head_size; at += LANES) {
            Floats query[HEADS];
            UNROLL for (int head = 0; head < HEADS; head++)
                query[head] = in_register(load(queries + head * head_size + at));
            UNROLL for (int key = 0; key < KEYS_AT_ONCE; key++) {
                Floats part = in_register(load(keys + offsets[done + key] + at));
                UNROLL for (int head = 0; head < HEADS; head++)
                    sums[head][key] = multiply_add(query[head], part, sums[head][key]);
            }
        }
        UNROLL for (int head = 0; head < HEADS; head++) {
            Quad four = sums_of_four(sums[head]);
            std::memcpy(scores + head * stride + done, &four, sizeof four);
        }
    }
}

// Replaces the scores with their unnormalised softmax weights, and returns the sum of those.
INLINE float softmax(float *scores, long count, float scale) {
    std::fill_n(scores + count, -count & (LANES - 1), -INFINITY);
    Floats most = splat(-INFINITY), total = {};
    for (long key = 0; key < count; key += LANES) most = larger(most, load(scores + key));
    most = splat(largest(most));
    for (long key = 0; key < count; key += LANES) {
        Floats weights = exponential(larger(splat(-60), (load(scores + key) - most) * scale));  // avoids subnormals
        store(scores + key, weights);
        total += weights;
    }
    return sum(total);
}

// Adds one block of weighted values to the sums, for VECTORS vectors of channels from `at` on.
template <int HEADS, int VECTORS, class T>
INLINE void weigh_channels(const Heads &heads, const T *values, long first, long head_size, long at, Upcoming<T> next) {
    const long *offsets = heads.seen.from(first), count = heads.seen.in_block(first), stride = heads.score_stride;
    const float *weights = heads.scores + first;
    float *stored = heads.sums + at;
    Floats sums[HEADS][VECTORS];
    UNROLL for (int head = 0; head < HEADS; head++)
        UNROLL for (int part = 0; part < VECTORS; part++)
            sums[head][part] = load(stored + head * head_size + part * LANES);
    for (long key = 0; key < count; key++) {
        next.prefetch(key, at, VECTORS * LANES);
        UNROLL for (int part = 0; part < VECTORS; part++) {
            Floats value = load(values + offsets[key] + at + part * LANES);
            UNROLL for (int head = 0; head < HEADS; head++)
                sums[head][part] = multiply_add(splat(weights[head * stride + key]), value, sums[head][part]);
        }
    }
    UNROLL for (int head = 0; head < HEADS; head++)
        UNROLL for (int part = 0; part < VECTORS; part++)
            store(stored + head * head_size + part * LANES, sums[head][part]);
}

template <int HEADS, class T>
NOINLINE void weigh(const Heads &heads, const T *values, long first, long head_size, Upcoming<T> next) {
    long at = 0;
    for (; at + VECTORS_AT_ONCE * LANES <= head_size; at += VECTORS_AT_ONCE * LANES)
        weigh_channels<HEADS, VECTORS_AT_ONCE>(heads, values, first, head_size, at, next);
    for (; at < head_size; at += LANES) weigh_channels<HEADS, 1>(heads, values, first, head_size, at, next);
}

// Some tokens of one sequence, with all their query heads that share a KV head. They take turns on each block of keys
// and of values, so it comes from memory once. Each head's sums have the order that they would have without the others.
template <class T> struct Tile {
    using Step = void (*)(const Heads &, const T *, long, long, Upcoming<T>);

    const Attend &pass;
    Thread &thread;
    Heads *heads = nullptr;
    long count = 0;
    VisibleKeys longest = {};

    Tile(const Attend &pass, Thread &thread, long sequence, long group, Span nodes) : pass(pass), thread(thread) {
        long size = pass.head_size, per_group = pass.heads / pass.groups, tokens = nodes.end - nodes.first;
        long length = pass.lengths[sequence], own_room = KEY_BLOCK + pass.tail + KEYS_AT_ONCE;
        long *shared = scratch<long>(length + tokens * own_room), *own = shared + length, listed_from = length;
        long stride = (length + pass.tail + LANES - 1) / LANES * LANES;
        float *rows = scratch<float>(tokens * per_group * (2 * size + stride));
        heads = scratch<Heads>(tokens * per_group);
        for (long node = nodes.first; node < nodes.end; node++, own += own_room) {
            long token = sequence * pass.nodes + node;
            const bool *visible = pass.visible + token * pass.tail;
            long all = length + std::count(visible, visible + pass.tail, true), oldest = 0;
            if (pass.window) oldest = std::max(all - pass.window - (pass.widening ? pass.widening[token] : 0), 0L);
            list_committed(shared, sequence, {oldest, listed_from});
            listed_from = std::min(listed_from, oldest);

            long committed = std::max(length - oldest, 0L), rest = committed % KEY_BLOCK;
            long *end = std::copy_n(shared + length - rest, rest, own);
            for (long row = 0, index = length; row < pass.tail; row++)
                if (visible[row] && index++ >= oldest) *end++ = pass.offset(sequence, length + row);
            std::fill_n(end, KEYS_AT_ONCE, end > own ? end[-1] : 0);
            VisibleKeys seen = {shared + length - committed, own, all - oldest, committed - rest};
            if (seen.count >= longest.count) longest = seen;

            for (long head = group * per_group, left = per_group, some; left; head += some, left -= some) {
                some = left % MAX_HEADS == 1 && left > 1 ? 2 : std::min<long>(left, MAX_HEADS);
                float *queries = rows, *sums = queries + some * size, *scores = sums + some * size;
                convert((const T *)pass.q + token * pass.q_stride + head * size, queries, some * size);
                std::fill_n(sums, some * size, 0.0f);
                heads[count++] = {seen, some, (token * pass.heads + head) * size, stride, queries, scores, sums};
                rows = scores + some * stride;
            }
        }
    }

    void list_committed(long *offsets, long sequence, Span entries) const {
        for (long index = entries.first; index < entries.end;) {
            long offset = pass.offset(sequence, index);
            long end = std::min((index / PAGE_TOKENS + 1) * PAGE_TOKENS, entries.end);
            for (long step = pass.head_size; index < end; index++, offset += step) offsets[index] = offset;
        }
    }

    void attend(const T *keys, const T *values, const T *next_keys) {
        long size = pass.head_size;
        sweep({score<1, T>, score<2, T>, score<3, T>}, keys, values);
        for (Heads *each = heads; each < heads + count; each++)
            for (long head = 0; head < each->count; head++)
                each->totals[head] =
                    softmax(each->scores + head * each->score_stride, each->seen.count, 1 / std::sqrt((float)size));
        sweep({weigh<1, T>, weigh<2, T>, weigh<3, T>}, values, next_keys);
        for (const Heads *each = heads; each < heads + count; each++)
            for (long head = 0; head < each->count; head++)
                for (long at = head * size; at < (head + 1) * size; at += LANES)
                    store((T *)pass.out + each->out_index + at, load(each->sums + at) / each->totals[head]);
    }

    // Each turn prefetches its part of a later block. Past the end of `entries`, those are the first of `following`.
    void sweep(const std::array<Step, MAX_HEADS> &steps, const T *entries, const T *following) {
        long end = (longest.count + KEY_BLOCK - 1) / KEY_BLOCK * KEY_BLOCK, part = (KEY_BLOCK + count - 1) / count;
        for (long first = 0, ahead = std::min(KEYS_AHEAD, end); first < end; first += KEY_BLOCK, ahead += KEY_BLOCK) {
            const T *plane = ahead < end ? entries : following;
            long later = ahead < end ? ahead : ahead - end, unfetched = longest.in_block(later);
            const long *offsets = longest.from(later);
            for (const Heads *each = heads; each < heads + count; each++) {
                Upcoming<T> next = {plane, offsets, std::min(part, unfetched)};
                offsets += next.count, unfetched -= next.count;
                if (each != heads) thread.prefetch_weights<16 * LINE_BYTES>();
                if (first < each->seen.count) steps[each->count - 1](*each, entries, first, pass.head_size, next);
            }
        }
    }
};

template <class T> void Attend::run(Thread &thread) const {
    long size = head_size, queries = batch * groups * nodes, tile_nodes = std::max(TILE_HEADS * groups / heads, 1L);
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
    thread.each_span(queries, [&](Span taken, bool) {
        for (long query = taken.first, some; query < taken.end; query += some) {
            long node = query % nodes, group = query / nodes % groups, sequence = query / nodes / groups;
            some = std::min({taken.end - query, nodes - node, tile_nodes});
            long next_group = node + some < nodes ? group : std::min(group + 1, groups - 1);
            Tile<T>(*this, thread, sequence, group, {node, node + some})
                .attend(plane(0, group), plane(1, group), plane(0, next_group));
        }
    });
}
