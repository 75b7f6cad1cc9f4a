// The threads of one parallel region, which run a list of kernel calls together.
#pragma once
#include <sched.h>

#include <atomic>

#include "vectors.h"

// AMD's cores, which alone have SSE4A, read fastest into the L1 cache. Others have few requests in flight for it.
#ifdef __SSE4A__
constexpr int LOCALITY = 3;
#else
constexpr int LOCALITY = 2;
#endif

struct Span {
    long first, end;
};

// Consecutive weights that one thread will read. `position` counts the bytes that it reads before them.
struct Range {
    uintptr_t begin, end;
    long position;
};

// Runs ahead of a thread through its share of all the matrices in the region. A pass takes as long as its weights take
// to arrive, so memory is kept busy across calls: during attention, at barriers, and up to each matrix's first byte.
struct Prefetcher {
    uintptr_t at;
    const Range *range;  // the list ends with one that has no end

    long position() const { return range->position + (at - range->begin); }

    // Fetches BYTES, and moves on by `step`, which is less if the caller is to come back for the same weights.
    template <long BYTES> __attribute__((always_inline)) void fetch(long step) {
        UNROLL for (long line = 0; line < BYTES; line += LINE_BYTES) __builtin_prefetch((char *)at + line, 0, LOCALITY);
        if (__builtin_expect((at += step) >= range->end, 0)) at = (++range)->begin;
    }
};

// In bytes. The least lead covers the latency of memory, and the greatest leaves room in the L2 cache.
constexpr long LEAST_LEAD = 4096, GREATEST_LEAD = 192 << 10;

// The thread that is waited for may need this core. But a core that is yielded to another program is gone for
// milliseconds, so a thread first waits for about one.
constexpr long SPINS_BEFORE_YIELDING = 40000;

struct alignas(2 * LINE_BYTES) Counter {
    std::atomic<long> value{0};
};

struct Team {
    Counter arrivals;
    std::vector<Counter> taken;  // two for each thread, which `Thread::each_span` uses in turn
    char *shared;                // scratch memory for the whole team
};

struct Thread {
    Team &team;
    long index, count;
    Prefetcher ahead;
    const Range *reading;  // the next range that this thread will multiply
    long barriers = 0, turn = 0;

    Span share(long items, long owner) const { return {items * owner / count, items * (owner + 1) / count}; }
    Span share(long items) const { return share(items, index); }

    // For loops that read little memory themselves.
    template <long BYTES> __attribute__((always_inline)) void prefetch_weights() {
        if (ahead.range->end != UINTPTR_MAX && ahead.position() - reading->position < GREATEST_LEAD)
            ahead.fetch<BYTES>(BYTES);
    }

    void barrier() {
        if (count == 1) return;
        long all = ++barriers * count;
        team.arrivals.value.fetch_add(1, std::memory_order_acq_rel);
        for (long spins = 0; team.arrivals.value.load(std::memory_order_acquire) < all; spins++) {
            prefetch_weights<4 * LINE_BYTES>();
            if (spins > SPINS_BEFORE_YIELDING) sched_yield();
            else pause_briefly();
        }
    }

    // Calls `work(span, is_own)` for this thread's share, and then helps the others with theirs, since cores differ in
    // speed. A barrier must separate two calls.
    template <class Work> void each_span(long items, Work work) {
        turn ^= 1;
        team.taken[2 * index + (turn ^ 1)].value.store(0, std::memory_order_relaxed);
        for (long other = 0; other < count; other++) {
            long owner = (index + other) % count;
            auto &taken = team.taken[2 * owner + turn].value;
            auto [first, end] = share(items, owner);
            // Taking items waits for all earlier stores, so most of those that are left are taken at once.
            for (long left; (left = end - first - taken.load(std::memory_order_relaxed)) > 0;) {
                long some = other ? (left + 1) / 2 : (2 * left + 2) / 3;
                long item = first + taken.fetch_add(some, std::memory_order_relaxed);
                work(Span{item, std::min(item + some, end)}, !other);
            }
        }
    }

    template <class Work> void each(long items, Work work) {
        each_span(items, [&](Span taken, bool is_own) {
            for (long item = taken.first; item < taken.end; item++) work(item, is_own);
        });
    }

    static void pause_briefly() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
};
