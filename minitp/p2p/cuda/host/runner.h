// Plays a list of kernel launches for every rank, with the ranks as threads: the sanitizer cannot see across processes.
//
// Usage: runner PLAN MEMORY. MEMORY is a file of bytes, read at the start and written back at the end. PLAN is 64-bit
// words: ranks, most blocks, most threads, and then for each rank its number of launches and each launch as kernel,
// blocks, threads, number of arguments, and each argument as a length in words and those words.
// A word whose upper 16 bits are POINTER_TAG is a pointer, and the rest of it an offset into MEMORY.

namespace host {

constexpr u64 POINTER_TAG = 0xFFF7;
constexpr int MOST_ARGUMENTS = 32;

extern void (*const KERNELS[])(void**);

[[noreturn]] void fault(const char* what) {
    fprintf(stderr, "fault: %s\n", what);
    _Exit(3);
}

struct Launch {
    u64 kernel, blocks, threads;
    void* arguments[MOST_ARGUMENTS];
    Meeting* meetings;  // one for each block
};

struct Rank {
    u64 count;
    Launch* launches;
    Meeting stream;  // a launch starts when the one before has ended
};

struct Thread {
    Rank* rank;
    u32 block, thread;
    pthread_t handle;
};

// The same threads serve all launches. Were they started anew, the sanitizer could take one for an ended thread of
// another rank, and invent an order between the two.
void* serve(void* argument) {
    const Thread& self = *(Thread*)argument;
    u32 launches_ended = 0;
    for (u64 i = 0; i < self.rank->count; i++) {
        Launch& launch = self.rank->launches[i];
        if (self.block < launch.blocks && self.thread < launch.threads) {
            blockIdx = {self.block}, threadIdx = {self.thread};
            gridDim = {u32(launch.blocks)}, blockDim = {u32(launch.threads)};
            block = &launch.meetings[self.block], block_meetings = 0;
            KERNELS[launch.kernel](launch.arguments);
        }
        self.rank->stream.attend(launches_ended);
    }
    return nullptr;
}

char* read_file(const char* path, long& size) {
    FILE* file = fopen(path, "rb");
    void* content;
    if (!file || fseek(file, 0, SEEK_END) || posix_memalign(&content, 256, size = ftell(file))) fault(path);
    rewind(file);
    if (long(fread(content, 1, size, file)) != size) fault(path);
    fclose(file);
    return (char*)content;
}

void read_launch(Launch& launch, u64*& word, char* memory) {
    launch.kernel = *word++, launch.blocks = *word++, launch.threads = *word++;
    launch.meetings = new Meeting[launch.blocks];
    for (u64 block = 0; block < launch.blocks; block++) launch.meetings[block].open(launch.threads);
    for (u64 i = 0, count = *word++; i < count; i++) {
        const u64 length = *word++;
        launch.arguments[i] = word;
        for (u64* end = word + length; word < end; word++)
            if (*word >> 48 == POINTER_TAG) *word = u64(memory) + (*word << 16 >> 16);
    }
}

}  // namespace host

int main(int, char** paths) {
    using namespace host;
    long plan_size, memory_size;
    u64* word = (u64*)read_file(paths[1], plan_size);
    char* memory = read_file(paths[2], memory_size);

    const u64 size = *word++, blocks = *word++, threads = *word++;
    Rank* ranks = new Rank[size];
    for (Rank* rank = ranks; rank < ranks + size; rank++) {
        rank->stream.open(blocks * threads);
        rank->launches = new Launch[rank->count = *word++];
        for (u64 i = 0; i < rank->count; i++) read_launch(rank->launches[i], word, memory);
    }

    const u64 total = size * blocks * threads;
    Thread* all = new Thread[total];
    for (u64 i = 0; i < total; i++) {
        all[i] = {ranks + i / (blocks * threads), u32(i / threads % blocks), u32(i % threads), {}};
        if (pthread_create(&all[i].handle, nullptr, serve, all + i)) fault("cannot start a thread");
    }
    for (u64 i = 0; i < total; i++) pthread_join(all[i].handle, nullptr);

    FILE* file = fopen(paths[2], "wb");
    if (!file || long(fwrite(memory, 1, memory_size, file)) != memory_size || fclose(file)) fault(paths[2]);
}
