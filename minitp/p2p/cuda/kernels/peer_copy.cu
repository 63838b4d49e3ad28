// Copy bytes with the SMs. Either side may be a peer's memory, or the host's: once mapped, it is just an address.
//
// Schedules use the copy engines instead, because each block here takes an SM away from the matmul.
#include "ranges.cuh"

extern "C" __global__ void peer_copy(char* out, const char* source, u64 bytes) {
    copy_range(whole_grid(), out, source, bytes);
}
