// Hold this stream until one peer has signalled. One thread.
//
// The kernel does nothing but last: the stream starts its next copy or matmul only when it has ended.
#include "flags.cuh"

extern "C" __global__ void wait_for_peer(const __grid_constant__ Team team, int slot, int peer, u64 epoch) {
    await_flag(team, slot, peer, epoch);
}
