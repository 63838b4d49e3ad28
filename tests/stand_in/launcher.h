// Runs the kernel named by KERNEL as a library call. A block is one thread here: threads are the host runner's job.
#include <atomic>
#include <thread>
#include <vector>

struct Fault {};

void host::fault(const char*) { throw Fault(); }

template <class... Parameters>
int sizes_of(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

extern "C" int parameter_sizes(int* sizes) { return sizes_of(KERNEL, sizes); }

extern "C" int launch(unsigned blocks, void** arguments) {
    std::atomic<int> faults = 0;
    auto run_block = [&](unsigned block) {
        host::Meeting alone;
        alone.open(1);
        host::block = &alone, host::block_meetings = 0;
        blockIdx = {block}, gridDim = {blocks}, threadIdx = {0}, blockDim = {1};
        try {
            host::call(KERNEL, arguments);
        } catch (Fault) {
            faults++;
        }
    };
    std::vector<std::thread> others;
    for (unsigned block = 1; block < blocks; block++) others.emplace_back(run_block, block);
    run_block(0);
    for (auto& thread : others) thread.join();
    return faults;
}
