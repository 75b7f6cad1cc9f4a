// What Python calls: one function that runs a list of kernel calls in one parallel region.
// A call is a `Header` and then the kernel's struct, all of whose fields have eight bytes.
#include "approximate.h"
#include "attention.h"
#include "copies.h"
#include "delta.h"
#include "linear.h"
#include "rows.h"

struct Header {
    long kernel;
    long half;  // activations are bfloat16 instead of float32; sums are always float32
};

template <class... Kernel> struct KernelList {
    template <class Use> static void for_calls(const char *at, const char *end, Use use) {
        while (at < end) {
            auto [kernel, half] = *(const Header *)at;
            at += sizeof(Header);
            ((kernel-- == 0 ? (use(*(const Kernel *)at, half), at += sizeof(Kernel)) : at), ...);
        }
    }
};

// In the order of `_SIGNATURES` in library.py.
using Kernels = KernelList<Linear, Pack, Embed, Rescore, Attend, Delta, RmsNorm, Angles, Rotate, Pairwise, Perturb, Top,
                           Gather, TreeMask, Locate, MovePaths>;

// The threads are those of PyTorch's OpenMP runtime, which is called directly so that any compiler will do.
struct OpenMp {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_index)(), (*thread_count)();
};

struct Region {
    const char *calls, *end;
    const OpenMp *openmp;  // null on one thread
    Team team;
};

static void run_thread(void *argument) {
    auto &[calls, end, openmp, team] = *(Region *)argument;
    Thread thread{team, openmp ? openmp->thread_index() : 0, openmp ? openmp->thread_count() : 1};
    static thread_local std::vector<Range> ranges;
    ranges.clear();
    Kernels::for_calls(calls, end, [&](const auto &call, bool) {
        if constexpr (std::is_same_v<decltype(call), const Linear &>) call.list_weights(thread, ranges);
    });
    ranges.push_back({ranges.empty() ? (uintptr_t)calls : ranges.back().begin, UINTPTR_MAX});
    for (size_t at = 1; at < ranges.size(); at++)
        ranges[at].position = ranges[at - 1].position + (ranges[at - 1].end - ranges[at - 1].begin);
    thread.reading = ranges.data(), thread.ahead = {ranges[0].begin, ranges.data()};
    bool is_first = true;
    Kernels::for_calls(calls, end, [&](const auto &call, bool half) {
        if (!std::exchange(is_first, false)) thread.barrier();
        half ? call.template run<bfloat16>(thread) : call.template run<float>(thread);
    });
}

extern "C" {

long run_lanes() { return LANES; }

long run_channel_bytes(long type, long inputs) { return Matrix{type, inputs}.panel_bytes() / PANEL; }

void run_calls(const char *calls, long bytes, const OpenMp *openmp, long threads) {
    long shared = 0;
    Kernels::for_calls(calls, calls + bytes, [&](const auto &call, bool) {
        if constexpr (std::is_same_v<decltype(call), const Linear &>) shared = std::max(shared, call.shared_bytes());
    });
    Region region{calls, calls + bytes, threads > 1 ? openmp : nullptr};
    region.team.taken = std::vector<Counter>(2 * threads);
    region.team.shared = scratch<char>(shared);
    region.openmp ? openmp->parallel(run_thread, &region, threads, 0) : run_thread(&region);
}
}
