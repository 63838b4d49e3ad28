// Copy or add up a range of memory, with many threads and 16 bytes to an access.
#ifndef MINITP_RANGES
#define MINITP_RANGES
#include "flags.cuh"
#include "numbers.cuh"

// The threads that share a range. Neighbours take neighbouring addresses, so that a warp's accesses coalesce.
struct Crew {
    u64 me, size;
};

__device__ inline Crew this_block() { return {threadIdx.x, blockDim.x}; }
__device__ inline Crew whole_grid() { return {u64(blockIdx.x) * blockDim.x + threadIdx.x, u64(gridDim.x) * blockDim.x}; }
__device__ inline u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

__device__ inline void copy_range(Crew crew, char* out, const char* source, u64 bytes) {
    // Single bytes up to the first multiple of 16. If the two sides reach one at different times, single bytes it is.
    const u64 head = (u64(out) - u64(source)) % 16 ? bytes : smaller(bytes, -u64(out) % 16);
    const u64 tail = bytes - (bytes - head) % 16;
    for (u64 i = crew.me; i < head; i += crew.size) out[i] = source[i];

    constexpr int IN_FLIGHT = 4;  // a peer's answer takes microseconds, so ask several times before waiting for one
    const u64 stride = 16 * crew.size;
    u64 i = head + 16 * crew.me;
    for (; i + (IN_FLIGHT - 1) * stride < tail; i += IN_FLIGHT * stride) {
        Bytes16 loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) loaded[k] = load16(source + i + k * stride);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) store16(out + i + k * stride, loaded[k]);
    }
    for (; i < tail; i += stride) store16(out + i, load16(source + i));

    for (u64 j = tail + crew.me; j < bytes; j += crew.size) out[j] = source[j];
}

// out[i] = scale * (parts[0][i] + parts[1][i] + ...) for i in [begin, end), rounded once. `begin` is a multiple of 8.
// The order is the same on every rank, so all get the same bits.
template <class T>
__device__ inline void sum_range(Crew crew, void* to, const Buffers& parts, int count, u64 begin, u64 end, double scale) {
    using Sum = typename T::Sum;
    constexpr int LANES = 16 / sizeof(T);
    struct Pack {
        T lane[LANES];
    };
    T* out = (T*)to;

    u64 misaligned = u64(out) % 16;
    for (int p = 0; p < count; p++) misaligned |= u64(parts.of[p]) % 16;
    const u64 tail = misaligned ? begin : end - (end - begin) % LANES;

    for (u64 i = begin + LANES * crew.me; i < tail; i += LANES * crew.size) {
        Bytes16 loaded[MOST_RANKS];  // every part's load is in flight before the first is used
#pragma unroll
        for (int p = 0; p < MOST_RANKS; p++)
            if (p < count) loaded[p] = load16((const T*)parts.of[p] + i);

        Pack result;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            Sum sum = same_bits<Pack>(loaded[0]).lane[lane].widen();
#pragma unroll
            for (int p = 1; p < MOST_RANKS; p++)
                if (p < count) sum += same_bits<Pack>(loaded[p]).lane[lane].widen();
            result.lane[lane] = T::narrow(sum * Sum(scale));
        }
        store16(out + i, same_bits<Bytes16>(result));
    }

    for (u64 i = tail + crew.me; i < end; i += crew.size) {  // what is left, an element at a time
        Sum sum = ((const T*)parts.of[0])[i].widen();
        for (int p = 1; p < count; p++) sum += ((const T*)parts.of[p])[i].widen();
        out[i] = T::narrow(sum * Sum(scale));
    }
}

#endif
