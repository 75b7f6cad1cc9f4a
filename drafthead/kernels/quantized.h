// GGUF's block formats: how a file stores them, how our panels do, and their product with 8-bit inputs.
// A panel holds the file's own integers and scales in another order, so no weight is rounded again.
#pragma once
#include "threads.h"

// These are ggml's numbers.
enum Type { F32 = 0, Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K, BF16 = 30 };

// A weight is d * scale * (q - offset) + dmin * minimum, with an unsigned q. A block has one d and one dmin. In a
// K-quant each sub-block has a scale and a minimum, and elsewhere they are 1.
struct Format {
    int bits, offset;
    bool has_minimum;
    int weights, sub_block, file_bytes;  // of a block; `sub_block` is 0 if it has none
};

constexpr Format format_of(Type type) {
    switch (type) {
    case Q4_0: return {4, 8, false, 32, 0, 18};
    case Q4_1: return {4, 0, true, 32, 0, 20};
    case Q5_0: return {5, 16, false, 32, 0, 22};
    case Q5_1: return {5, 0, true, 32, 0, 24};
    case Q2_K: return {2, 0, true, 256, 16, 84};
    case Q3_K: return {3, 4, false, 256, 16, 110};
    case Q4_K: return {4, 0, true, 256, 32, 144};
    case Q5_K: return {5, 0, true, 256, 32, 176};
    case Q6_K: return {6, 32, false, 256, 16, 210};
    default: return {8, 128, false, 32, 0, 34};
    }
}

// Calls `use` with the type as a compile-time constant.
template <class Use> INLINE void with_type(long type, Use use) {
#define CASE(TYPE) case TYPE: return use(std::integral_constant<Type, TYPE>{});
    switch (type) {
        CASE(Q4_0) CASE(Q4_1) CASE(Q5_0) CASE(Q5_1) CASE(Q8_0) CASE(Q2_K) CASE(Q3_K) CASE(Q4_K) CASE(Q5_K) CASE(Q6_K)
    }
#undef CASE
}

// The kernels take weights in parts of 32, each of which is two groups of 16.
constexpr int PART = 32, GROUP = 16, PANEL = 2 * LANES;

struct Part {
    uint8_t q[PART];
    int8_t scale[2] = {1, 1}, minimum[2] = {1, 1};  // by group
    float16 d, dmin = {};
};

// Reads one part of a block in the file's layout.
template <Type TYPE> INLINE Part read_part(const uint8_t *__restrict block, int index) {
    Part part;
    auto half_at = [&](int at) { return float16{uint16_t(block[at] | block[at + 1] << 8)}; };
    auto negated = [](float16 x) { return float16{uint16_t(x.bits ^ 0x8000)}; };
    auto fill = [&](auto weight) { for (int at = 0; at < PART; at++) part.q[at] = weight(at); };
    if constexpr (TYPE == Q8_0) {
        part.d = half_at(0);
        fill([&](int at) { return block[2 + at] ^ 0x80; });
    } else if constexpr (format_of(TYPE).weights == PART) {
        constexpr Format format = format_of(TYPE);
        const uint8_t *low = block + format.file_bytes - GROUP;
        part.d = half_at(0);
        if (format.has_minimum) part.dmin = half_at(2);
        for (int at = 0; at < GROUP; at++) part.q[at] = low[at] & 15, part.q[GROUP + at] = low[at] >> 4;
        for (int byte = 0; byte < 4 && format.bits == 5; byte++) {
            // The product spreads the byte's bits over eight bytes, and the sum moves each to the top of its own.
            uint64_t spread = (low[byte - 4] * 0x0101010101010101u & 0x8040201008040201) + 0x7F7F7F7F7F7F7F7F, q;
            std::memcpy(&q, part.q + 8 * byte, 8);
            q |= spread >> 3 & 0x1010101010101010;
            std::memcpy(part.q + 8 * byte, &q, 8);
        }
    } else if constexpr (TYPE == Q2_K) {
        part.d = half_at(80), part.dmin = negated(half_at(82));
        for (int group : {0, 1})
            part.scale[group] = block[2 * index + group] & 15, part.minimum[group] = block[2 * index + group] >> 4;
        fill([&](int at) { return block[16 + index / 4 * 32 + at] >> index % 4 * 2 & 3; });
    } else if constexpr (TYPE == Q3_K) {
        part.d = half_at(108);
        for (int sub = 2 * index; sub < 2 * index + 2; sub++) {
            int low = block[96 + sub % 8] >> sub / 8 * 4 & 15, high = block[104 + sub % 4] >> sub / 4 * 2 & 3;
            part.scale[sub % 2] = (low | high << 4) - 32;
        }
        fill([&](int at) {
            return (block[32 + index / 4 * 32 + at] >> index % 4 * 2 & 3) | (block[at] >> index & 1) << 2;
        });
    } else if constexpr (TYPE == Q6_K) {
        part.d = half_at(208);
        for (int group : {0, 1}) part.scale[group] = block[192 + 2 * index + group];
        const uint8_t *low = block + index / 4 * 64 + index % 2 * 32, *high = block + 128 + index / 4 * 32;
        fill([&](int at) { return (low[at] >> index % 4 / 2 * 4 & 15) | (high[at] >> index % 4 * 2 & 3) << 4; });
    } else {
        const uint8_t *s = block + 4 + index, *low = block + format_of(TYPE).file_bytes - 128 + index / 2 * 32;
        part.d = half_at(0), part.dmin = negated(half_at(2));
        part.scale[0] = part.scale[1] = index < 4 ? s[0] & 63 : (s[4] & 15) | s[-4] >> 6 << 4;
        part.minimum[0] = part.minimum[1] = index < 4 ? s[4] & 63 : s[4] >> 4 | s[0] >> 6 << 4;
        fill([&](int at) {
            return (low[at] >> index % 2 * 4 & 15) | (TYPE == Q5_K ? (block[16 + at] >> index & 1) << 4 : 0);
        });
    }
    return part;
}

// Widens one row of a file's blocks.
template <Type TYPE> static void widen_row(const uint8_t *blocks, long width, float *to) {
    constexpr Format format = format_of(TYPE);
    for (long first = 0; first < width; first += PART) {
        Part part = read_part<TYPE>(blocks + first / format.weights * format.file_bytes, first % format.weights / PART);
        float d = load(&part.d, 1)[0], dmin = load(&part.dmin, 1)[0];
        for (int at = 0; at < PART; at++) {
            float scale = d * part.scale[at / GROUP], minimum = dmin * part.minimum[at / GROUP];
            to[first + at] = scale * (part.q[at] - format.offset) + minimum;
        }
    }
}

// One block of a panel's output channels, which are the last axis of every array. A 32-bit lane has four weights of a
// group, its numbers j, j + 4, j + 8 and j + 12. Their bits are split into planes of 8, 4, 2 or 1, which fill words.
template <Type TYPE> struct PanelBlock {
    static constexpr Format format = format_of(TYPE);
    static constexpr int TERMS = 1 + format.has_minimum;
    static constexpr int SUBS = format.sub_block ? format.weights / format.sub_block : 0;

    float16 d[TERMS][PANEL];
    int8_t scales[TERMS * SUBS][PANEL];
    uint32_t planes[format.weights / PART][format.bits][PANEL];

    // Calls `use(word, shift, place, mask)` for each plane of one of a part's eight quads. Its bits are
    // `word >> shift & mask`, and belong at `place` in each byte.
    template <class Use> __attribute__((always_inline)) static void for_planes(int quad, Use use) {
        int place = 0;
        UNROLL for (int width = 8; width; width /= 2) {
            if (!(format.bits & width)) continue;
            use(place + quad * width / 8, quad * width % 8, place, ((1u << width) - 1) * 0x01010101);
            place += width;
        }
    }

    void write(long channel, const uint8_t *block) {
        for (int index = 0; index < format.weights / PART; index++) {
            Part part = read_part<TYPE>(block, index);
            uint32_t words[format.bits] = {};
            UNROLL for (int quad = 0; quad < 8; quad++) {
                const uint8_t *q = part.q + quad / 4 * GROUP + quad % 4;
                uint32_t four = q[0] | q[4] << 8 | q[8] << 16 | uint32_t(q[12]) << 24;
                for_planes(quad, [&](int word, int shift, int place, uint32_t mask) {
                    words[word] |= (four >> place & mask) << shift;
                });
            }
            UNROLL for (int word = 0; word < format.bits; word++) planes[index][word][channel] = words[word];
            d[0][channel] = part.d;
            if constexpr (format.has_minimum) d[1][channel] = part.dmin;
            if constexpr (SUBS > 0)
                for (int group : {0, 1}) {
                    int sub = (index * PART + group * GROUP) / format.sub_block;
                    scales[sub][channel] = part.scale[group];
                    if (format.has_minimum) scales[SUBS + sub][channel] = part.minimum[group];
                }
        }
    }

    __attribute__((always_inline)) Bits weights(int index, int quad, int half) const {
        Bits q = {};
        for_planes(quad, [&](int word, int shift, int place, uint32_t mask) {
            Bits plane = (Bits)load((const float *)planes[index][word] + half * LANES);
            q |= (shift > place ? plane >> (shift - place) : plane << (place - shift)) & mask << place;
        });
        return q;
    }

    // With `term` 0 this is d * scale, and with 1 it is dmin * minimum. Both products are exact.
    __attribute__((always_inline)) Floats factor(int term, int group, int half) const {
        Floats whole = load(d[term] + half * LANES);
        if constexpr (SUBS > 0)
            return whole * load(scales[term * SUBS + group * GROUP / format.sub_block] + half * LANES);
        return whole;
    }
};

// A group of one row's inputs, rounded to 8 bits. llama.cpp gives 32 or 256 inputs one scale, which is less exact.
struct InputGroup {
    int32_t quads[4];
    float scale;
    union {
        int32_t start;  // of an integer sum, which takes the format's offset off
        float total;    // of the inputs, if the format has a minimum
    };
};

#if defined(__ARM_FEATURE_DOTPROD) && LANES == 4
// Both sides of Arm's dot product are signed, so there a weight of 8 bits has its offset taken off at once.
constexpr int offset_of(Format format) { return format.bits == 8 ? 0 : format.offset; }
#else
constexpr int offset_of(Format format) { return format.offset; }
#endif

// The group's inputs come as GROUP / LANES vectors. A NaN or an infinity among them ends up in the scale.
INLINE InputGroup round_inputs(const Floats *x, Format format) {
    Ints most = {}, bytes = {}, total = {}, quad_of_lane;
    UNROLL for (int lane = 0; lane < LANES; lane++) quad_of_lane[lane] = lane / 4;
    UNROLL for (int at = 0; at < GROUP / LANES; at++) most = larger(most, (Ints)x[at] & 0x7FFFFFFF);
    float top = std::max(bits_as<float>(largest(most)), 1e-30f), inverse = 127 / top;
    UNROLL for (int at = 0; at < GROUP / LANES; at++) {
        Ints q = (Ints)((Bits)(x[at] * inverse + 0x1.8p23f) - (Bits)splat(0x1.8p23f));
        bytes += (Ints)((Bits)(q & 255) << (Bits)(8 * (quad_of_lane + at * LANES / 4)));
        total += q;
    }
    InputGroup group;
    auto quads = fold(bytes);
    std::memcpy(group.quads, &quads, sizeof quads);
    group.scale = top * (1.0f / 127);
    if (format.has_minimum) group.total = group.scale * sum(total);
    else group.start = -offset_of(format) * sum(total);
    return group;
}

// Adds the product of a group's weights, which have BITS bits, and its inputs to each lane of `sum`.
template <int BITS> INLINE Ints add_group(const Bits (&weights)[4], const int32_t *x, Ints sum) {
#if defined(__ARM_FEATURE_DOTPROD) && LANES == 4
    int8x16_t inputs = vld1q_s8((const int8_t *)x);
    auto quad = [&](int at) { return (int8x16_t)(BITS == 8 ? weights[at] ^ 0x80808080 : weights[at]); };
    int32x4_t two = vdotq_laneq_s32(vdotq_laneq_s32((int32x4_t)sum, quad(0), inputs, 0), quad(1), inputs, 1);
    return (Ints)vdotq_laneq_s32(vdotq_laneq_s32(two, quad(2), inputs, 2), quad(3), inputs, 3);
#elif defined(DOT_BYTES)
    UNROLL for (int at = 0; at < 4; at++)
        sum = (Ints)DOT_BYTES((Native)sum, (Native)weights[at], (Native)(x[at] + Ints{}));
    return sum;
#elif defined(X86)
    // Sums of pairs have 16 bits. They hold four quads of 5 bits or two of 6, and 8 bits go in two halves.
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    constexpr int AT_ONCE = BITS == 6 ? 2 : 4;
    UNROLL for (int shift = 0; shift < (BITS == 8 ? 8 : 4); shift += 4)
        UNROLL for (int first = 0; first < 4; first += AT_ONCE) {
            Shorts pairs = {};
            UNROLL for (int at = first; at < first + AT_ONCE; at++) {
                Bits some = BITS == 8 ? weights[at] >> shift & 0x0F0F0F0F : weights[at];
                pairs += (Shorts)X86(maddubs_epi16)((Native)some, (Native)(x[at] + Ints{}));
            }
            sum += (Ints)X86(madd_epi16)((Native)pairs, (Native)(int16_t(1 << shift) + Shorts{}));
        }
    return sum;
#else
    UNROLL for (int at = 0; at < 4; at++)
        UNROLL for (int shift = 0; shift < 32; shift += 8)
            sum += (Ints)(weights[at] >> shift & 255) * int8_t(x[at] >> shift);
    return sum;
#endif
}

// Unpacks some weights once, and keeps them in registers while all rows pass by. So no tile limits the rows.
template <int GROUPS, int HALVES, Type TYPE>
INLINE void multiply_groups(const PanelBlock<TYPE> &block, int index, int first_group, int first_half,
                            const InputGroup *x, long rows, Floats (*sums)[2]) {
    constexpr Format format = format_of(TYPE);
    Bits weights[HALVES][GROUPS][4];
    Floats scale[HALVES], minimum[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) {
        UNROLL for (int quad = 0; quad < 4 * GROUPS; quad++)
            weights[half][quad / 4][quad % 4] = block.weights(index, 4 * first_group + quad, first_half + half);
        scale[half] = block.factor(0, 2 * index + first_group, first_half + half);
        if constexpr (format.has_minimum) minimum[half] = block.factor(1, 2 * index + first_group, first_half + half);
    }
    for (const InputGroup *end = x + rows; x < end; x++, sums++) {
        Floats products[HALVES], totals;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const InputGroup &input = x[group * rows];
            if constexpr (format.has_minimum) totals = group ? totals + input.total : splat(input.total);
            UNROLL for (int half = 0; half < HALVES; half++) {
                Ints start = (format.has_minimum ? 0 : input.start) + Ints{};
                Ints dot = add_group<format.bits>(weights[half][group], input.quads, start);
                Floats product = __builtin_convertvector(dot, Floats), step = splat(input.scale);
                products[half] = group ? multiply_add(product, step, products[half]) : product * step;
            }
        }
        UNROLL for (int half = 0; half < HALVES; half++) {
            Floats total = multiply_add(products[half], scale[half], (*sums)[first_half + half]);
            if constexpr (format.has_minimum) total = multiply_add(minimum[half], totals, total);
            (*sums)[first_half + half] = total;
        }
    }
}

// The microkernel, for inputs [groups, rows]. With `is_far_ahead`, the prefetcher may fall back a little.
template <Type TYPE>
NOINLINE void quantized_panel(const char *panel, long inputs, const InputGroup *x, long rows, Prefetcher &prefetcher,
                              bool is_far_ahead, Floats (*sums)[2]) {
    constexpr Format format = format_of(TYPE);
    // With 32 registers, there is room for both vectors of channels, and for two groups if they have one scale.
    constexpr int HALVES = REGISTERS == 32 ? 2 : 1, GROUPS = format.sub_block == GROUP ? 1 : HALVES;
    constexpr long STEPS = format.weights / GROUP / GROUPS, BYTES = (sizeof(PanelBlock<TYPE>) + STEPS - 1) / STEPS;
    long step = is_far_ahead ? BYTES / 2 : BYTES;
    Prefetcher ahead = prefetcher;
    for (long row = 0; row < rows; row++) sums[row][0] = sums[row][1] = Floats{};
    for (auto *block = (const PanelBlock<TYPE> *)panel; inputs > 0; block++, inputs -= format.weights)
        for (int index = 0; index < format.weights / PART; index++)
            UNROLL for (int group = 0; group < 2; group += GROUPS, x += GROUPS * rows) {
                ahead.fetch<BYTES>(step);
                UNROLL for (int half = 0; half < 2; half += HALVES)
                    multiply_groups<GROUPS, HALVES>(*block, index, group, half, x, rows, sums);
            }
    prefetcher = ahead;
}

// Looks up `count` rows of a matrix in the file's layout, and widens them.
struct Embed {
    const uint8_t *blocks;
    const int64_t *rows;
    void *y;
    long type, height, width, row_bytes, count;

    template <class T> void run(Thread &thread) const {
        float *wide = scratch<float>(width);
        for (auto [at, end] = thread.share(count); at < end; at++) {
            const uint8_t *row = blocks + std::clamp<long>(rows[at], 0, height - 1) * row_bytes;
            if (type == F32) std::memcpy(wide, row, row_bytes);
            if (type == BF16) convert((const bfloat16 *)row, wide, width);
            with_type(type, [&](auto TYPE) { widen_row<TYPE>(row, width, wide); });
            convert(wide, (T *)y + at * width, width);
        }
    }
};
