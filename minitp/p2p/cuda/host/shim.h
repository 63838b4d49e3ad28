// What CUDA and kernels/ptx.cuh give a kernel, for an ordinary C++ compiler. Each CUDA thread is a thread of the host.
//
// It has no warps, no shared memory, no scopes and no caches. It does have the C++ memory model, whose release and
// acquire are those of PTX, and which ThreadSanitizer can check.
#define MINITP_PTX  // ptx.cuh then adds nothing

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct alignas(16) Bytes16 {
    u32 word[4];
};

namespace host {

// A meeting point for a fixed set of threads. It takes turns between two barriers: with one, the sanitizer would let a
// thread that is slow to wake inherit what a fast one did after the meeting, and so miss races.
struct Meeting {
    pthread_mutex_t lock[2];
    pthread_cond_t all_here[2];
    u32 arrivals[2], size;

    void open(u32 threads) {
        size = threads;
        for (int side = 0; side < 2; side++) {
            arrivals[side] = 0;
            pthread_mutex_init(&lock[side], nullptr);
            pthread_cond_init(&all_here[side], nullptr);
        }
    }

    void attend(u32& attended) {
        const u32 side = attended % 2, needed = (attended / 2 + 1) * size;
        attended++;
        pthread_mutex_lock(&lock[side]);
        if (++arrivals[side] == needed) pthread_cond_broadcast(&all_here[side]);
        while (arrivals[side] < needed) pthread_cond_wait(&all_here[side], &lock[side]);
        pthread_mutex_unlock(&lock[side]);
    }
};

struct Index {
    u32 x;
};

inline thread_local Meeting* block;
inline thread_local u32 block_meetings;

[[noreturn]] void fault(const char* what);  // supplied by whatever runs the kernels

inline void* aligned(const void* address) {
    if (u64(address) % 16) fault("a 16-byte access at an address that is not a multiple of 16");
    return const_cast<void*>(address);
}

// Call a kernel the way the driver does, with a pointer to each argument.
template <class T>
T unpack(const void* bytes) {
    T value;
    memcpy(&value, bytes, sizeof(T));
    return value;
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
    struct Call {  // braces, unlike a call's parentheses, are evaluated from left to right
        Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
    };
    Call{kernel, unpack<Parameters>(*arguments++)...};
}

template <u64... SIZES, class... Parameters>
constexpr bool takes(void (*)(Parameters...)) {
    if constexpr (sizeof...(SIZES) == sizeof...(Parameters)) return ((SIZES == sizeof(Parameters)) && ...);
    return false;
}

}  // namespace host

inline thread_local host::Index threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { host::block->attend(host::block_meetings); }

inline void store_release(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
inline u64 load_acquire(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
inline void store_relaxed(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELAXED); }
inline u64 load_relaxed(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }

inline Bytes16 load16(const void* from) { return *(Bytes16*)host::aligned(from); }
inline void store16(void* to, Bytes16 bytes) { *(Bytes16*)host::aligned(to) = bytes; }

inline float half_to_float(u16 half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    float value = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) value = fraction ? NAN : INFINITY;
    return half >> 15 ? -value : value;
}

inline u16 float_to_half(float value) {
    const u16 sign = signbit(value) ? 0x8000 : 0;
    const float size = fabsf(value);
    if (size != size) return 0x7FFF;
    if (size >= 65520) return sign | 0x7C00;
    const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return sign | (((exponent + 14) << 10) + int(rintf(ldexpf(size, 10 - exponent))));  // may carry into the exponent
}

inline u64 nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

inline void back_off() {
    const timespec pause = {0, 100000};
    nanosleep(&pause, nullptr);
}

inline void give_up() { host::fault("a wait for a flag ran out of time"); }
