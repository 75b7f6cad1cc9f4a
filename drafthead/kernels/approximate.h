// The second stage of a head's output layer; approximate.py has the first.
#pragma once
#include "threads.h"

// Replaces about the `count` largest of each row's estimated logits with true ones, from the [outputs, inputs] weights.
struct Rescore {
    const void *x;
    const bfloat16 *weights;
    void *logits;
    long rows, inputs, outputs, count;

    // No sort is needed: `count` of the maxima of interleaved classes are at or above the result.
    template <class T> float threshold(const T *row) const {
        long classes = (4 * count + LANES - 1) / LANES * LANES;
        float *maxima = scratch<float>(classes);
        std::fill_n(maxima, classes, -INFINITY);
        for (long start = 0; start < outputs; start += classes)
            for (long at = 0; at < classes && start + at + LANES <= outputs; at += LANES)
                store(maxima + at, larger(load(row + start + at), load(maxima + at)));
        std::nth_element(maxima, maxima + classes - count, maxima + classes);
        return maxima[classes - count];
    }

    template <class T> void run(Thread &thread) const {
        for (auto [row, end] = thread.share(rows); row < end; row++) {
            T *estimates = (T *)logits + row * outputs;
            float least = threshold(estimates);
            long *chosen = scratch<long>(outputs), found = 0;
            for (long first = 0; first < outputs; first += LANES) {
                Floats some = load(estimates + first, outputs - first);
                if (!any(some >= least)) continue;
                for (long at = first; at < std::min(first + LANES, outputs); at++)
                    chosen[found] = at, found += some[at - first] >= least;
            }
            const T *input = (const T *)x + row * inputs;
            for (long next = 0; next < found; next++) {
                const bfloat16 *weight = weights + chosen[next] * inputs;
                const bfloat16 *later = weights + chosen[std::min(next + 6, found - 1)] * inputs;
                Floats sums[2] = {};
                for (long at = 0; at < inputs; at += 2 * LANES) {
                    __builtin_prefetch(later + at, 0, 2);
                    UNROLL for (int half : {0, 1}) {
                        long place = at + half * LANES, left = std::max(inputs - place, 0L);
                        sums[half] = multiply_add(load(weight + place, left), load(input + place, left), sums[half]);
                    }
                }
                store(estimates + chosen[next], splat(sum(sums[0] + sums[1])), 1);
            }
        }
    }
};
