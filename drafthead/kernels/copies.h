// Kernels that only move values, or build indices. In a recorded pass they spare the threads a return to PyTorch.
#pragma once
#include "attention.h"

// to[i] = from[i + index[i] * axis_stride], over four axes with strides in bytes, where an entry is `bytes` long.
// Without an index it is a strided copy, and with one any of gather, index_select and embedding. With
// `scatters`, the index moves the destination instead.
struct Gather {
    const char *from, *index;
    char *to;
    long sizes[4], from_strides[4], index_strides[4], to_strides[4], axis_size, axis_stride, scatters, bytes;

    template <class> void run(Thread &thread) const {
        for (auto [entry, end] = thread.share(sizes[0] * sizes[1] * sizes[2] * sizes[3]); entry < end; entry++) {
            long source = 0, at = 0, destination = 0;
            for (long axis = 3, rest = entry; rest; rest /= sizes[axis--]) {
                long step = rest % sizes[axis];
                source += step * from_strides[axis], at += step * index_strides[axis];
                destination += step * to_strides[axis];
            }
            long picked = index ? std::clamp<long>(*(const int64_t *)(index + at), 0, axis_size - 1) : 0;
            (scatters ? destination : source) += picked * axis_stride;
            std::memcpy(to + destination, from + source, bytes);
        }
    }
};

// For [batch, nodes] parents, marks what each node sees, and gives its depth. Padding is its own parent.
struct TreeMask {
    const int64_t *parents;
    bool *visible;
    int64_t *depths;
    long batch, nodes;

    template <class> void run(Thread &thread) const {
        for (auto [tree, end] = thread.share(batch); tree < end; tree++)
            for (long node = 0, at = tree * nodes; node < nodes; node++, at++) {
                long parent = tree * nodes + parents[at];
                if (parent < at) std::copy_n(visible + parent * nodes, nodes, visible + at * nodes);
                else std::fill_n(visible + at * nodes, nodes, false);
                visible[at * nodes + node] = true;
                depths[at] = parent < at ? depths[parent] + 1 : 0;
            }
    }
};

// The places in a pool of the entries at [batch, count] offsets from each sequence's end.
// Without `pages`, it gives their indices in the text.
struct Locate {
    const int32_t *pages;
    const int64_t *lengths, *offsets;
    int64_t *places;
    long table_width, batch, count, offsets_stride;

    template <class> void run(Thread &thread) const {
        for (auto [sequence, end] = thread.share(batch); sequence < end; sequence++)
            for (long at = 0; at < count; at++) {
                long index = lengths[sequence] + offsets[sequence * offsets_stride + at];
                places[sequence * count + at] = pages ? place_of(pages + sequence * table_width, index) : index;
            }
    }
};

// Moves the entries of each sequence's accepted nodes, [batch, depth], to its end, in all planes of a pool.
struct MovePaths {
    char *pool;
    const int32_t *pages;
    const int64_t *lengths, *paths;
    long planes, capacity, bytes, table_width, batch, depth;

    template <class> void run(Thread &thread) const {
        for (long sequence = 0; sequence < batch; sequence++)
            for (long step = 1; step < depth; step++) {
                long node = paths[sequence * depth + step];
                if (node <= step) continue;  // it is in place, or the path has ended
                long from = place_of(pages + sequence * table_width, lengths[sequence] + node);
                long to = place_of(pages + sequence * table_width, lengths[sequence] + step);
                for (auto [plane, end] = thread.share(planes); plane < end; plane++) {
                    char *entries = pool + plane * capacity * bytes;
                    std::memcpy(entries + to * bytes, entries + from * bytes, bytes);
                }
            }
    }
};
