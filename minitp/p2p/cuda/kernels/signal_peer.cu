// Tell one peer that this stream's work so far is done. One thread.
//
// The stream finishes earlier kernels and copies before it starts this one, and a release covers all that came before
// it, also from other threads. So a peer that acquires the flag may read what they wrote.
#include "flags.cuh"

extern "C" __global__ void signal_peer(const __grid_constant__ Team team, int slot, int peer, u64 epoch) {
    raise_flag(team, slot, peer, epoch);
}
