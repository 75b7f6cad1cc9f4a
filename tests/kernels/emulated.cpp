// The kernels as a program, so that an emulator can run them. It reads a call and its tensors, runs the call on two
// threads, and writes the tensors back.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "library.cpp"

static thread_local int own_index;

static void parallel(void (*work)(void *), void *argument, unsigned, unsigned) {
    std::thread other([=] { own_index = 1, work(argument); });
    work(argument), other.join();
}

int main() {
    OpenMp openmp = {parallel, [] { return own_index; }, [] { return 2; }};
    for (long counts[2]; std::fread(counts, sizeof counts, 1, stdin); std::fflush(stdout)) {
        std::vector<long> call(counts[0]), sizes(counts[1]);
        std::fread(call.data(), 8, call.size(), stdin), std::fread(sizes.data(), 8, sizes.size(), stdin);
        long *pointers = call.data() + 2;
        for (size_t at = 0; at < sizes.size(); at++) {
            pointers[at] = pointers[at] ? (long)std::aligned_alloc(128, sizes[at] / 128 * 128 + 128) : 0;
            std::fread((char *)pointers[at], 1, sizes[at], stdin);
        }
        run_calls((const char *)call.data(), 8 * call.size(), &openmp, 2);
        for (size_t at = 0; at < sizes.size(); at++)
            std::fwrite((char *)pointers[at], 1, sizes[at], stdout), std::free((char *)pointers[at]);
    }
}
