// The functions that Python calls. With `half`, activations are bfloat16 instead of float32. Sums are always float32.
#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "rows.h"

#define IN_EITHER_TYPE(...)    \
    if (half) {                \
        typedef bfloat16 T;    \
        __VA_ARGS__;           \
    } else {                   \
        typedef float T;       \
        __VA_ARGS__;           \
    }

extern "C" {

long run_lanes() { return LANES; }

void run_linear(long half, const Matrix *matrix, void *x, void *residual, void *y, long rows, long threads) {
    IN_EITHER_TYPE(linear(*matrix, (T *)x, (T *)residual, (T *)y, rows, threads))
}

void run_attend(long half, const Pass *pass, long layer, long window, long heads, void *q, long q_stride, void *k,
                long k_stride, void *v, long v_stride, void *out, long threads) {
    IN_EITHER_TYPE(attend<T>(*pass, layer, window, heads, {(T *)q, q_stride}, {(T *)k, k_stride}, {(T *)v, v_stride},
                             (T *)out, threads))
}

void run_delta_rule(long half, const Delta *delta, long threads) { IN_EITHER_TYPE(delta_rule<T>(*delta, threads)) }

void run_rms_norm(long half, long half_gain, void *x, void *gain, void *y, long rows, long gain_rows, long width,
                  float eps) {
    if (half_gain) return rms_norm((bfloat16 *)x, (bfloat16 *)gain, (bfloat16 *)y, rows, gain_rows, width, eps);
    IN_EITHER_TYPE(rms_norm((T *)x, (float *)gain, (T *)y, rows, gain_rows, width, eps))
}

void run_sigmoid_gate(long half, void *x, void *gate, void *y, long count) {
    IN_EITHER_TYPE(sigmoid_gate((T *)x, (T *)gate, (T *)y, count))
}

void run_rotate(long half, void *x, long stride, void *cos, void *sin, void *y, long tokens, long heads, long size) {
    IN_EITHER_TYPE(rotate((T *)x, stride, (T *)cos, (T *)sin, (T *)y, tokens, heads, size))
}

// The `nodes` rows of `x` that belong to one key share its noise. `floors` may be null.
void run_perturb(const float *x, const float *temperatures, const uint32_t *keys, const uint32_t *tokens,
                 const float *floors, float *y, long count, long nodes, long width, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (count > 1 && count * width > MIN_PARALLEL / 4)
    for (long key = 0; key < count; key++) {
        float *noise = scratch<float>(width);
        if (temperatures[key] > 0) gumbel(keys + 2 * key, tokens, noise, width);
        else std::fill_n(noise, width, 0);
        for (long row = key * nodes; row < (key + 1) * nodes; row++)
            perturb(x + row * width, noise, temperatures[key], floors ? floors[row] : -INFINITY, y + row * width, width);
    }
}

// With a `sharpness` above 0, the values become those of log_softmax(sharpness * x).
void run_top(const float *x, float *values, int64_t *indices, long rows, long width, long count, float sharpness,
             long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * width > MIN_PARALLEL / 4)
    for (long row = 0; row < rows; row++) {
        float *best = values + row * count;
        top(x + row * width, width, count, best, indices + row * count);
        if (sharpness <= 0) continue;
        float most = best[0], total = log_total(x + row * width, width, most, sharpness);
        for (long rank = 0; rank < count; rank++) best[rank] = (best[rank] - most) * sharpness - total;
    }
}
}
