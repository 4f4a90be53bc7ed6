// Runs a launch on one host thread, with a fiber for each of a group's threads.
//
// A warp runs as far as it can before the next one starts, which is the order that best exposes a missing
// barrier. Odd groups run their warps and lanes backwards, and the last group runs first.

#include <sys/mman.h>

#include <vector>

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
uint4 *shared_words;
}

constexpr int WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10, SHARED_ROOM = 256 << 10;

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fetch {
    uint4 *to;
    const uint4 *from;
};

struct Fiber {
    void *stack_pointer;
    State state;
    // Of the shuffle at which it waits.
    uint64_t value;
    int mask, size;
    // Copies that it has started. They happen only when it awaits them.
    std::vector<Fetch> fetches;
};

static Fiber fibers[MOST_THREADS], *running;
static void *scheduler;
static void (*kernel)(const void *);
static const void *argument;

// Saves the callee-saved registers on this stack, and resumes another. swapcontext would add a system call.
constexpr int SAVED_REGISTERS = 6;
extern "C" void switch_stacks(void **saved, void *resumed);
asm(R"(
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

static void stop(State state) {
    running->state = state;
    switch_stacks(&running->stack_pointer, scheduler);
}

// ---- What a kernel calls

extern "C" void emulated_barrier() { stop(AT_BARRIER); }

extern "C" uint64_t emulated_shuffle(uint64_t value, int mask, int size) {
    running->value = value, running->mask = mask, running->size = size;
    stop(AT_SHUFFLE);
    return running->value;
}

extern "C" void emulated_fetch(void *to, const void *from) {
    running->fetches.push_back({(uint4 *)to, (const uint4 *)from});
}

extern "C" void emulated_await() {
    for (Fetch fetch : running->fetches) *fetch.to = *fetch.from;
    running->fetches.clear();
}

// ---- The scheduler. Its functions return what went wrong, or null.

static char *mapped(size_t bytes) {
    return (char *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void run_thread() {
    kernel(argument);
    stop(DONE);
}

static void prepare_thread(int thread) {
    static char *stacks = mapped(MOST_THREADS * STACK_BYTES);
    // Staggered, or the tops of all stacks would compete for one set of the cache.
    void **top = (void **)(stacks + (thread + 1) * STACK_BYTES - thread % 64 * 320) - 2;
    *top = (void *)run_thread;
    fibers[thread].stack_pointer = top - SAVED_REGISTERS;
    fibers[thread].state = READY;
    fibers[thread].fetches.clear();
}

// Until every lane is done, or at a barrier.
static const char *run_warp(Fiber *lanes, bool backwards) {
    while (true) {
        int shuffling = 0;
        for (int turn = 0; turn < WARP; turn++) {
            running = lanes + (backwards ? WARP - 1 - turn : turn);
            threadIdx.x = running - fibers;
            if (running->state == READY) switch_stacks(&scheduler, running->stack_pointer);
            shuffling += running->state == AT_SHUFFLE;
        }
        if (shuffling == 0) return nullptr;
        if (shuffling < WARP) return "not all lanes of a warp reached a shuffle";

        uint64_t offered[WARP];
        for (int lane = 0; lane < WARP; lane++) offered[lane] = lanes[lane].value;
        for (int lane = 0; lane < WARP; lane++) {
            Fiber &fiber = lanes[lane];
            if (fiber.mask != lanes->mask || fiber.size != lanes->size) return "lanes reached different shuffles";
            fiber.value = offered[lane ^ fiber.mask];
            fiber.state = READY;
        }
    }
}

static const char *run_group(int threads, bool backwards) {
    for (int thread = 0; thread < threads; thread++) prepare_thread(thread);
    while (true) {
        for (int first = 0; first < threads; first += WARP) {
            Fiber *lanes = fibers + (backwards ? threads - WARP - first : first);
            if (const char *problem = run_warp(lanes, backwards)) return problem;
        }
        int waiting = 0;
        for (int thread = 0; thread < threads; thread++) waiting += fibers[thread].state == AT_BARRIER;
        if (waiting == 0) return nullptr;
        if (waiting < threads) return "not all threads of a group reached a barrier";
        for (int thread = 0; thread < threads; thread++) fibers[thread].state = READY;
    }
}

// Shared memory ends here, where a page that faults begins.
static char *guard_page() {
    char *guard = mapped(2 * SHARED_ROOM) + SHARED_ROOM;
    mprotect(guard, SHARED_ROOM, PROT_NONE);
    return guard;
}

extern "C" const char *launch(void (*entry)(const void *), const void *call, int groups, int threads, int shared_bytes) {
    static char *shared_end = guard_page();
    shared_words = (uint4 *)(shared_end - (shared_bytes + 15) / 16 * 16);
    kernel = entry, argument = call, blockDim.x = threads, gridDim.x = groups;
    for (int group = groups - 1; group >= 0; group--) {
        blockIdx.x = group;
        memset(shared_words, 0xFF, shared_bytes);  // NaN in every float type
        if (const char *problem = run_group(threads, group % 2)) return problem;
    }
    return nullptr;
}
