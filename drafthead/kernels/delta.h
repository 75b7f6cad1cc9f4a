// Gated DeltaNet between its two matmuls: the causal convolution, the delta rule and the gated norm.
// Every token advances its parent's state by the same steps, so its bits do not depend on the tree or on the chunks.
#pragma once
#include "threads.h"

// delta.py describes the tensors. An offset counts from a sequence's committed length, so a negative one is committed.
struct Delta {
    const char *x, *recent;
    char *out;
    float *states;
    const float *taps, *decay_rates, *decay_bias, *gain;
    const int64_t *rows, *lengths, *pending, *counts, *parents;
    long batch, nodes, is_tree, ring, tap_count, key_heads, value_heads, key_size, value_size;
    double eps;

    template <class T> void run(Thread &thread) const;
};

struct DeltaToken {
    float *q, *k, *v, *out;
    float decay, beta;
};

// One step on VECTORS vectors of a state's columns, which do not interact. `to` may be `from`, or null.
template <int VECTORS>
NOINLINE void delta_step(const float *from, float *to, const DeltaToken &token, long first, long rows, long width) {
    long left = VECTORS > 1 ? LANES : width - first;
    Floats delta[VECTORS] = {}, out[VECTORS] = {}, decay = splat(token.decay);
    for (long row = 0, at = first; row < rows; row++, at += width) {
        Floats k = splat(token.k[row]);
        UNROLL for (int each = 0; each < VECTORS; each++)
            delta[each] = multiply_add(load(from + at + each * LANES, left), k, delta[each]);
    }
    UNROLL for (int each = 0; each < VECTORS; each++)
        delta[each] = (load(token.v + first + each * LANES, left) - delta[each] * decay) * token.beta;
    for (long row = 0, at = first; row < rows; row++, at += width) {
        Floats k = splat(token.k[row]), q = splat(token.q[row]);
        UNROLL for (int each = 0; each < VECTORS; each++) {
            Floats state = multiply_add(load(from + at + each * LANES, left), decay, k * delta[each]);
            out[each] = multiply_add(state, q, out[each]);
            if (to) store(to + at + each * LANES, state, left);
        }
    }
    UNROLL for (int each = 0; each < VECTORS; each++) store(token.out + first + each * LANES, out[each], left);
}

// The work on one value head of one sequence.
template <class T> struct DeltaHead {
    const Delta &d;
    long sequence, head;
    DeltaToken token;
    long keys = d.key_heads * d.key_size, values = d.value_heads * d.value_size, channels = 2 * keys + values;
    long kept = channels + 2 * d.value_heads, state_size = d.key_size * d.value_size;
    const int64_t *parents = d.parents + sequence * d.nodes;

    // A token's projections, or null before the start of the text.
    const T *input(long offset) const {
        if (offset >= 0) return (const T *)d.x + (sequence * d.nodes + offset) * (kept + values);
        long position = d.lengths[sequence] + offset;
        return position < 0 ? nullptr : (const T *)d.recent + (d.rows[sequence] * d.ring + position % d.ring) * kept;
    }

    T *output(long offset) const { return (T *)d.out + (sequence * d.nodes + offset) * values + head * d.value_size; }

    // The convolution reads the token and its ancestors, and is followed by SiLU.
    void convolve(long offset, long first, long size, float *to) const {
        std::fill_n(to, size, 0);
        for (long tap = d.tap_count - 1; tap >= 0 && input(offset); tap--) {
            const T *x = input(offset) + first;
            const float *weights = d.taps + tap * channels + first;
            for (long at = 0, left = size; left > 0; at += LANES, left -= LANES)
                store(to + at, multiply_add(load(x + at, left), load(weights + at, left), load(to + at, left)), left);
            offset = offset < 0 ? offset - 1 : parents[offset];
        }
        for (long at = 0; at < size; at += LANES) store(to + at, silu(load(to + at, size - at)), size - at);
    }

    void normalise(float *x, float scale) const {
        scale *= inverse_rms(x, d.key_size, 1e-6f / d.key_size) / std::sqrt((float)d.key_size);
        for (long at = 0; at < d.key_size; at++) x[at] *= scale;
    }

    void advance(long offset, const float *from, float *to) {
        long first = head / (d.value_heads / d.key_heads) * d.key_size;
        convolve(offset, first, d.key_size, token.q), normalise(token.q, 1 / std::sqrt((float)d.key_size));
        convolve(offset, keys + first, d.key_size, token.k), normalise(token.k, 1);
        convolve(offset, 2 * keys + head * d.value_size, d.value_size, token.v);
        const T *gates = input(offset) + channels + head;
        float step = load(gates + d.value_heads, 1)[0] + d.decay_bias[head];
        token.beta = 1 / (1 + std::exp(-load(gates, 1)[0]));
        token.decay = std::exp(-d.decay_rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));

        constexpr int WIDE = LANES == 16 ? 8 : 4;  // twice as many accumulators must fit in registers
        long at = 0, width = d.value_size;
        for (; at + WIDE * LANES <= width; at += WIDE * LANES) delta_step<WIDE>(from, to, token, at, d.key_size, width);
        for (; at + 2 * LANES <= width; at += 2 * LANES) delta_step<2>(from, to, token, at, d.key_size, width);
        for (; at < width; at += LANES) delta_step<1>(from, to, token, at, d.key_size, width);
        if (offset >= 0) write_output(offset);
    }

    void write_output(long offset) const {
        const T *gate = input(offset) + kept + head * d.value_size;
        float scale = inverse_rms(token.out, d.value_size, d.eps);
        for (long at = 0, left = d.value_size; left > 0; at += LANES, left -= LANES) {
            Floats normed = load(token.out + at, left) * scale * load(d.gain + at, left);
            store(output(offset) + at, normed * silu(load(gate + at, left)), left);
        }
    }

    long next_child(long parent, long after) const {
        return std::find(parents + after + 1, parents + d.nodes, parent) - parents;
    }

    // Depth first, with a stack of states at `free`. A last child overwrites its parent's, and a leaf stores none.
    void visit_children(long parent, float *state, float *free) {
        for (long node = next_child(parent, parent), next; node < d.nodes; node = next) {
            next = next_child(parent, node);
            float *own = next == d.nodes && parent >= 0 ? state : free;
            bool is_leaf = next_child(node, node) == d.nodes;
            advance(node, state, is_leaf ? nullptr : own);
            if (!is_leaf) visit_children(node, own, own + state_size);
        }
    }

    void run(float *stack) {
        float *state = d.states + (d.rows[sequence] * d.value_heads + head) * state_size;
        if (!d.lengths[sequence]) std::fill_n(state, state_size, 0);
        for (long offset = -d.pending[sequence]; offset < d.counts[sequence]; offset++) advance(offset, state, state);
        if (d.is_tree) return visit_children(-1, state, stack);
        for (long offset = d.counts[sequence]; offset < d.nodes; offset++) std::fill_n(output(offset), d.value_size, 0);
    }
};

template <class T> void Delta::run(Thread &thread) const {
    // Each state on the stack but the first is a parent's with two children, so there is at most one for two nodes.
    long stack_size = is_tree ? (nodes / 2 + 1) * key_size * value_size : 0;
    thread.each(batch * value_heads, [&](long each, bool) {
        float *stack = scratch<float>(stack_size + 2 * (key_size + value_size));
        float *q = stack + stack_size, *k = q + key_size, *v = k + key_size;
        DeltaHead<T>{*this, each / value_heads, each % value_heads, {q, k, v, v + value_size}}.run(stack);
    });
}
