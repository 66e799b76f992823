// A program on the driver's API, with a mode for each test. The tests find lines by their `@` marks.
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <string>
#include <thread>
#include <vector>

using Address = unsigned long long;
constexpr size_t MIB = 1 << 20;

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxSetCurrent(void*);
int cuCtxSynchronize();
int cuMemAlloc_v2(Address*, size_t);
int cuMemFree_v2(Address);
int cuMemAllocAsync(Address*, size_t, void*);
int cuMemFreeAsync(Address, void*);
int cuMemsetD8Async(Address, unsigned char, size_t, void*);
int cuMemCreate(Address*, size_t, const int*, Address);
int cuMemRelease(Address);
}

#define CHECK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "failed: %s\n", #call), exit(3)))
#define APART __attribute__((noinline))

static void use_gpu(int gpu) {
    void* context;
    CHECK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, gpu) || cuCtxSetCurrent(context));
}

namespace thrust {
template <class T>
APART Address allocate(size_t count) {
    Address block;
    CHECK(cuMemAlloc_v2(&block, count * sizeof(T)));
    return block;
}
}  // namespace thrust

namespace model {
__attribute__((always_inline)) inline void remember() {
    Address kept;
    CHECK(cuMemAlloc_v2(&kept, 4 * MIB));  // @leak
}
}  // namespace model

APART void train(int steps) {
    Address weights = thrust::allocate<float>(25 * MIB);  // @weights
    for (int step = 0; step < steps; step++) {
        Address scratch;
        CHECK(cuMemAllocAsync(&scratch, 32 * MIB, nullptr));  // @scratch
        model::remember();                                    // @inlined
        CHECK(cuMemFreeAsync(scratch, nullptr));
    }
    CHECK(cuMemFree_v2(weights));
}

APART void exhaust() {
    Address block;
    while (cuMemAlloc_v2(&block, 100 * MIB) == 0) continue;  // @exhaust
    abort();
}

APART void overrun() {
    Address block = thrust::allocate<char>(1000);  // @overrun
    CHECK(cuMemsetD8Async(block, 7, 1001, nullptr) || cuMemFree_v2(block) || cuCtxSynchronize());
}

APART void churn(int pairs) {
    for (Address block; pairs--;) {
        CHECK(cuMemAllocAsync(&block, 1000, nullptr) || cuMemFreeAsync(block, nullptr));
    }
}

// The second gets the addresses that the first had.
APART void plugins() {
    for (const char* path : {"./first.so", "./second.so"}) {
        void* plugin = dlopen(path, RTLD_NOW);
        CHECK(!plugin || reinterpret_cast<int (*)()>(dlsym(plugin, "start"))() || dlclose(plugin));
    }
}

APART void threads() {
    auto work = [] {
        use_gpu(0);
        churn(3000);
        thrust::allocate<char>(MIB);  // @thread
        churn(1);
    };
    std::vector<std::thread> all;
    for (int count = 0; count < 4; count++) all.emplace_back(work);
    for (auto& thread : all) thread.join();
}

APART void family(char* program) {
    Address block = thrust::allocate<char>(MIB);
    for (bool execs : {false, true}) {
        if (fork() == 0) {
            cuMemFree_v2(block);
            if (execs) execl(program, program, "train", nullptr);
            exit(0);
        }
        CHECK(wait(nullptr) < 0);
    }
    use_gpu(1);
    thrust::allocate<char>(2 * MIB);
}

// Once it is armed, the next look at the list of libraries lingers, with the linker's lock held.
static std::atomic<bool> is_armed, is_lingering;

extern "C" int dl_iterate_phdr(int (*visit)(dl_phdr_info*, size_t, void*), void* data) {
    auto real = reinterpret_cast<decltype(&dl_iterate_phdr)>(dlsym(RTLD_NEXT, "dl_iterate_phdr"));
    auto linger = [](dl_phdr_info*, size_t, void*) { return is_lingering = true, usleep(200000), 1; };
    if (is_armed.exchange(false)) real(linger, nullptr);
    return real(visit, data);
}

APART void forks() {
    churn(1);
    std::thread other([] { use_gpu(0), is_armed = true, churn(1); });
    for (alarm(60); !is_lingering;) std::this_thread::yield();
    if (fork() == 0) alarm(20), _exit(!dlopen("libresolv.so.2", RTLD_NOW));
    int status;
    CHECK(wait(&status) < 0 || status);
    other.join();
}

APART void pages() {
    const int on_gpu_0[8] = {1, 0, 1, 0};
    Address first, second;
    thrust::allocate<char>(10 * MIB);
    CHECK(cuMemCreate(&first, 20 * MIB, on_gpu_0, 0));  // @pages
    CHECK(cuMemCreate(&second, 6 * MIB, on_gpu_0, 0) || cuMemRelease(second));
}

int main(int, char** arguments) {
    std::string mode = arguments[1];
    if (mode == "idle") return 0;
    use_gpu(0);
    if (mode == "train" || mode == "killed" || mode == "all-killed") train(10);
    if (mode == "all-killed") kill(getppid(), SIGKILL);
    if (mode == "killed" || mode == "all-killed") raise(SIGKILL);
    if (mode == "exhaust") exhaust();
    if (mode == "overrun") overrun();
    if (mode == "churn") churn(10000);
    if (mode == "plugins") plugins();
    if (mode == "threads") threads();
    if (mode == "family") family(arguments[0]);
    if (mode == "forks") forks();
    if (mode == "pages") pages();
    puts("done");
}
