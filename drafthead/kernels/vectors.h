// SIMD helpers. They use the vector extensions of GCC and Clang, so one source serves x86 and Arm at any width.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __FMA__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// X86(name) is the intrinsic for vectors of this width, and DOT_BYTES is VNNI's dot product, where they exist.
#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Native;
#ifdef __AVX512VNNI__
#define DOT_BYTES _mm512_dpbusd_epi32
#endif
#elif LANES == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define X86(name) _mm256_##name
typedef __m256i Native;
#ifdef __AVXVNNI__
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#endif
#endif

constexpr long LINE_BYTES = 64;
constexpr int REGISTERS = LANES == 8 ? 16 : 32;

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))  // for loops that need every register
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16)));
typedef uint16_t bfloat16;

struct float16 {
    uint16_t bits;
};

template <class To, class From> INLINE To bits_as(const From &from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

INLINE Floats splat(float x) { return x - Floats{}; }
template <class Vector> INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// The only FMA. The compiler is told to fuse nothing else, since two copies of a loop could then round differently.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef X86
    return X86(fmadd_ps)(a, b, c);
#elif LANES == 4 && defined(__aarch64__)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#elif defined(__FP_FAST_FMAF)
    UNROLL for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE Floats load(const float *from) {
    Floats x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

// On x86, GCC would otherwise load the vector again for each instruction that uses it.
INLINE Floats in_register(Floats x) {
#ifdef X86
    asm("" : "+v"(x));
#endif
    return x;
}

#ifdef X86
typedef long long HalfNative __attribute__((vector_size(2 * LANES)));
#endif

// GCC widens a generic vector in two halves, which takes four instructions where x86 has one.
INLINE Floats load(const bfloat16 *from) {
    Halves x;
    std::memcpy(&x, from, sizeof x);
#ifdef X86
    return (Floats)((Bits)X86(cvtepu16_epi32)((HalfNative)x) << 16);
#else
    return (Floats)(__builtin_convertvector(x, Bits) << 16);
#endif
}

INLINE Floats load(const float16 *from) {
    Halves x;
    std::memcpy(&x, from, sizeof x);
#ifdef X86
    return X86(cvtph_ps)((HalfNative)x);
#elif LANES == 4 && defined(__aarch64__)
    return (Floats)vcvt_f32_f16((float16x4_t)x);
#else
    Bits wide = __builtin_convertvector(x, Bits), magnitude = (wide & 0x7FFF) << 13;
    magnitude = (wide & 0x7C00) == 0x7C00 ? magnitude | 0x7F800000 : (Bits)((Floats)magnitude * 0x1p112f);
    return (Floats)(magnitude | (wide & 0x8000) << 16);
#endif
}

INLINE Floats load(const int8_t *from) {
#ifdef X86
    __m128i x = LANES == 16 ? _mm_loadu_si128((const __m128i *)from) : _mm_loadl_epi64((const __m128i *)from);
    return __builtin_convertvector((Ints)X86(cvtepi8_epi32)(x), Floats);
#else
    int8_t __attribute__((vector_size(LANES))) x;
    std::memcpy(&x, from, sizeof x);
    return __builtin_convertvector(__builtin_convertvector(x, Ints), Floats);
#endif
}

INLINE void store(float *to, Floats x) { std::memcpy(to, &x, sizeof x); }

INLINE void store(bfloat16 *to, Floats x) {
    Bits nearest_even = (Bits)x + 0x7FFF + ((Bits)x >> 16 & 1);
    Halves rounded = __builtin_convertvector((x == x ? nearest_even : (Bits)splat(NAN)) >> 16, Halves);
    std::memcpy(to, &rounded, sizeof rounded);
}

// A masked load and store, which touch only the first `count` values. `count` may exceed the number of lanes.
template <class T> INLINE Floats load(const T *from, long count) {
    if (count >= LANES) return load(from);
    T some[LANES] = {};
    std::copy_n(from, count, some);
    return load(some);
}

template <class T> INLINE void store(T *to, Floats x, long count) {
    if (count >= LANES) return store(to, x);
    T some[LANES];
    store(some, x);
    std::copy_n(some, count, to);
}

template <class From, class To> INLINE void convert(const From *from, To *to, long count) {
    for (long at = 0; at < count; at += LANES) store(to + at, load(from + at, count - at), count - at);
}

// Combines the vector's groups of four lanes into one.
template <class Vector, class Combine> INLINE auto fold(Vector x, Combine combine) {
    typedef int32_t IntQuad __attribute__((vector_size(16)));
    std::conditional_t<std::is_same_v<Vector, Floats>, Quad, IntQuad> quads[LANES / 4];
    std::memcpy(quads, &x, sizeof x);
    UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] = combine(quads[0], quads[i]);
    return quads[0];
}

template <class Vector> INLINE auto fold(Vector x) {
    return fold(x, [](auto a, auto b) { return a + b; });
}

template <class Vector> INLINE auto sum(Vector x) {
    auto quad = fold(x);
    quad += decltype(quad){quad[2], quad[3], quad[0], quad[1]};
    return quad[0] + quad[1];
}

template <class Vector> INLINE auto largest(Vector x) {
    auto quad = fold(x, [](auto a, auto b) { return larger(a, b); });
    quad = larger(quad, decltype(quad){quad[2], quad[3], quad[0], quad[1]});
    return larger(quad[0], quad[1]);
}

INLINE bool any(Ints flags) {
    auto words = bits_as<std::array<uint64_t, 2>>(fold(flags, [](auto a, auto b) { return a | b; }));
    return words[0] | words[1];
}

// Computes e^x as 2^n * e^r with |r| < 0.35, where eight Taylor terms reach float32's precision. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    x = x < -87.0f ? splat(-87) : x > 88.0f ? splat(88) : x;
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 5040);
    for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = multiply_add(series, r, splat(term));
    return series * (Floats)(((Bits)shifted + 127) << 23);
}

INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

// log((1 + s) / (1 - s)) for |s| < 0.18.
INLINE Floats log_of_ratio(Floats s) {
    Floats series = splat(2.0f / 9);
    for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = multiply_add(series, s * s, splat(term));
    return series * s;
}

// The natural logarithm of positive, normal numbers. It writes x as 2^n * m, with m near 1.
INLINE Floats logarithm(Floats x) {
    Ints n = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
    Floats m = (Floats)((Bits)x - ((Bits)n << 23));
    return multiply_add(__builtin_convertvector(n, Floats), splat(0.69314718f), log_of_ratio((m - 1) / (m + 1)));
}

// What RMSNorm multiplies a row by, before its gain.
template <class T> INLINE float inverse_rms(const T *row, long width, float eps) {
    Floats squares = {};
    for (long at = 0; at < width; at += LANES) {
        Floats x = load(row + at, width - at);
        squares = multiply_add(x, x, squares);
    }
    return 1 / std::sqrt(sum(squares) / width + eps);
}

// A thread-local buffer, which stays valid until the thread's next call with the same type.
template <class T> static T *scratch(long count) {
    struct alignas(LINE_BYTES) Line {  // a vector that straddles two cache lines takes twice as long to load
        char bytes[LINE_BYTES];
    };
    static thread_local std::vector<Line> memory;
    if (size_t lines = count * sizeof(T) / sizeof(Line) + 1; memory.size() < lines) memory.resize(lines);
    return (T *)memory.data();
}
