/* What tightfit adds to the driver. The test that names a case gives its options. */
#include "driver.h"

static const Access FROM_GPU = {{1, 0}, 3};

/* By a way that tightfit does not see. */
static void *drivers_own(const char *name) {
    void *(*find)(void *, const char *) = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.34");
    return find(dlopen("libcuda.so.1", RTLD_NOW), name);
}

/* With a limit of 256 MiB, like most of these. */
CASE(the_limit_is_the_size_of_the_device) {
    size_t free, total;
    Address refused;
    OK(cuInit(0));
    OK(cuDeviceTotalMem_v2(&total, 0));
    EQUAL(total, 256 * MIB);
    start(0);
    OK(cuMemGetInfo_v2(&free, &total));
    CHECK(free == 256 * MIB && total == 256 * MIB);
    Address block = plain(200 * MIB);
    EQUAL(left(), 56 * MIB);
    EQUAL(cuMemAlloc_v2(&refused, 58 * MIB), OUT_OF_MEMORY);
    EQUAL(cuMemAllocAsync(&refused, 58 * MIB, NULL), OUT_OF_MEMORY);
    OK(cuMemFree_v2(block));
    check_usable(ordered(left(), NULL), 256 * MIB, NULL);
}

CASE(a_full_pool_waits_for_unfinished_frees) {
    start(0);
    Handle first = new_stream(), second = new_stream(), graph;
    Address block = ordered(200 * MIB, first);
    keep_busy(block, 200 * MIB, first);
    OK(cuMemFreeAsync(block, first));
    block = plain(200 * MIB);
    check_usable(block, 200 * MIB, second);
    keep_busy(block, 200 * MIB, first);
    OK(cuStreamBeginCapture_v2(second, RELAXED));
    OK(cuMemFree_v2(block));
    OK(cuStreamEndCapture(second, &graph));
    check_usable(plain(200 * MIB), 200 * MIB, second);
}

CASE(a_free_during_a_capture_counts_when_that_ends) {
    start(0);
    Handle stream = new_stream(), graph;
    Address block = plain(200 * MIB);
    OK(cuStreamBeginCapture_v2(stream, RELAXED));
    OK(cuMemFree_v2(block));
    OK(cuStreamEndCapture(stream, &graph));
    EQUAL(left(), 256 * MIB);
}

CASE(the_freeing_stream_reuses_a_block_at_once) {
    start(0);
    Handle first = new_stream(), second = new_stream();
    Address block = ordered(64 * MIB, first), other = plain(256 * MIB);
    order(first, second);
    keep_busy(other, 256 * MIB, first);
    keep_busy(block, 64 * MIB, second);
    OK(cuMemFreeAsync(block, second));
    EQUAL(ordered(64 * MIB, second), block);
}

CASE(what_is_passed_on_counts_against_the_limit) {
    Handle primary = start(0), pool, context;
    Address block, refused;
    OK(cuMemFree_v2(plain(250 * MIB)));
    OK(cuMemPoolCreate(&pool, &ON_GPU));
    OK(cuMemAllocFromPoolAsync(&block, 100 * MIB, pool, NULL));
    OK(cuCtxCreate_v2(&context, 0, 0));
    plain(100 * MIB);
    EQUAL(left(), 56 * MIB);
    EQUAL(cuMemAlloc_v2(&refused, 100 * MIB), OUT_OF_MEMORY);
    OK(cuCtxDestroy_v2(context));
    OK(cuCtxSetCurrent(primary));
    EQUAL(left(), 156 * MIB);
    EQUAL(cuMemAlloc_v2(&refused, 200 * MIB), OUT_OF_MEMORY);
    OK(cuMemFreeAsync(block, NULL));
    plain(256 * MIB);
}

static Address map_page(size_t bytes, uint64_t *page) {
    Address range;
    OK(cuMemAddressReserve(&range, bytes, 0, 0, 0));
    OK(cuMemCreate(page, bytes, &ON_GPU, 0));
    OK(cuMemMap(range, bytes, 0, *page, 0));
    OK(cuMemSetAccess(range, bytes, &FROM_GPU, 1));
    return range;
}

CASE(a_page_counts_until_its_last_handle_and_mapping_are_gone) {
    uint64_t page, refused;
    start(0);
    Address range = map_page(200 * MIB, &page);
    EQUAL(cuMemCreate(&refused, 58 * MIB, &ON_GPU, 0), OUT_OF_MEMORY);
    OK(cuMemRelease(page));
    EQUAL(left(), 56 * MIB);
    OK(cuMemRetainAllocationHandle(&page, range + MIB));
    OK(cuMemUnmap(range, 200 * MIB));
    EQUAL(left(), 56 * MIB);
    OK(cuMemRelease(page));
    plain(200 * MIB);
    EQUAL(cuMemCreate(&refused, 58 * MIB, &ON_GPU, 0), OUT_OF_MEMORY);
    map_page(56 * MIB, &page);
}

CASE(what_the_driver_does_not_free_still_counts) {
    uint64_t page;
    start(0);
    Handle stream = new_stream(), graph;
    Address range = map_page(100 * MIB, &page);
    OK(cuMemRelease(page));
    CHECK(cuMemUnmap(range, 1000) != 0);
    OK(cuStreamBeginCapture_v2(stream, RELAXED));
    Address block = plain(100 * MIB);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuStreamBeginCapture_v2(stream, GLOBAL));
    CHECK(cuMemFree_v2(block) != 0);
    cuStreamEndCapture(stream, &graph);
    EQUAL(left(), 56 * MIB);
    OK(cuMemFree_v2(block));
    OK(cuMemUnmap(range, 100 * MIB));
    EQUAL(left(), 256 * MIB);
}

/* Without a limit. The pool's figure for the default pool is its free memory. */
CASE(free_memory_makes_way_for_the_programs_own_pages) {
    uint64_t page, reserved;
    Handle pool;
    start(0);
    OK(cuMemFree_v2(plain(1024 * MIB)));
    map_page(2 * MIB, &page);
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolGetAttribute(pool, RESERVED, &reserved));
    EQUAL(reserved, 0);
}

/* With 128 MiB of overflow as well. */
CASE(an_overflowed_block_passes_for_device_memory) {
    size_t total;
    Address refused;
    start(0);
    Address block = plain(320 * MIB);
    check_usable(block, 320 * MIB, NULL);
    for (size_t at = 0; at < 320 * MIB; at += 16 * MIB) EQUAL(attribute(MEMORY_TYPE, block + at), 2);
    OK(cuDeviceTotalMem_v2(&total, 0));
    CHECK(total == 256 * MIB && left() == 0);
    EQUAL(cuMemAlloc_v2(&refused, 128 * MIB), OUT_OF_MEMORY);
}

CASE(the_programs_own_pages_overflow) {
    uint64_t page;
    start(0);
    map_page(256 * MIB, &page);
    check_usable(map_page(128 * MIB, &page), 128 * MIB, NULL);
    EQUAL(cuMemCreate(&page, 2 * MIB, &ON_GPU, 0), OUT_OF_MEMORY);
}

CASE(its_pages_and_the_pool_share_the_cap) {
    uint64_t page;
    Address refused;
    start(0);
    plain(256 * MIB);
    Address range = map_page(100 * MIB, &page);
    EQUAL(cuMemAlloc_v2(&refused, 30 * MIB), OUT_OF_MEMORY);
    OK(cuMemUnmap(range, 100 * MIB));
    OK(cuMemRelease(page));
    plain(100 * MIB);
    EQUAL(cuMemCreate(&page, 30 * MIB, &ON_GPU, 0), OUT_OF_MEMORY);
}

CASE(an_overrun_is_reported_by_the_time_of_its_free) {
    start(0);
    Address block = plain(1000);
    OK(cuMemsetD8Async(block, 7, 1001, new_stream()));
    OK(cuMemFree_v2(block));
    _exit(0);
}

CASE(an_ipc_handle_is_refused) {
    char handle[64];
    start(0);
    for (int i = 0; i < 2; i++) EQUAL(cuIpcGetMemHandle(handle, plain(4 * MIB)), NOT_SUPPORTED);
}

/* A handle opens at the start of the driver's own allocation, so that must be the block's. */
CASE(an_ipc_handle_names_the_block) {
    int (*range)(Address *, size_t *, Address) = drivers_own("cuMemGetAddressRange_v2");
    start(0);
    for (size_t bytes = 1000; bytes < 100 * MIB; bytes *= 30) {
        char handle[64];
        Address block = plain(bytes), base;
        CHECK(is_pooled(block));
        OK(cuIpcGetMemHandle(handle, block));
        OK(range(&base, NULL, block + bytes - 1));
        EQUAL(base, block);
    }
}

static uint64_t access_from(int device, Address block) {
    uint64_t flags;
    OK(cuMemGetAccess(&flags, &(Location){1, device}, block));
    return flags;
}

/* The rest need the stand-in: two GPUs, or a version from the future. */
CASE(peers_reach_old_and_new_pages) {
    Handle second = start(1), pool;
    Address old = plain(4 * MIB);
    EQUAL(access_from(0, old), 0);
    start(0);
    OK(cuCtxEnablePeerAccess(second, 0));
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolSetAccess(pool, &(Access){{1, 1}, 3}, 1));
    Address own = ordered(4 * MIB, NULL);
    EQUAL(access_from(1, own), 3);
    OK(cuCtxSetCurrent(second));
    CHECK(access_from(0, old) == 3 && access_from(0, plain(64 * MIB)) == 3);
    EQUAL(attribute(ORDINAL, old), 1);
    OK(cuMemFreeAsync(own, NULL));
    EQUAL(cuMemFree_v2(own), INVALID_VALUE);
}

CASE(a_free_waits_for_peers) {
    Handle owner = start(1), done;
    Address block = plain(MIB);
    start(0);
    OK(cuCtxEnablePeerAccess(owner, 0));
    Handle stream = new_stream();
    keep_busy(plain(MIB), MIB, stream);
    OK(cuEventCreate(&done, 2));
    OK(cuEventRecord(done, stream));
    OK(cuMemFree_v2(block));
    OK(cuEventQuery(done));
}

CASE(a_grant_opens_plain_regions_unseen) {
    int (*enable)(Handle, unsigned) = drivers_own("cuCtxEnablePeerAccess");
    Handle owner = start(0), pool;
    CHECK(is_pooled(ordered(MIB, NULL)));
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolSetAccess(pool, &(Access){{1, 1}, 3}, 1));
    for (int round = 0; round < 2; round++) {
        start(1);
        EQUAL(enable(owner, 0), ALREADY_ENABLED);
        OK(cuCtxEnablePeerAccess(owner, 0));
        EQUAL(cuCtxEnablePeerAccess(owner, 0), ALREADY_ENABLED);
        OK(cuCtxDisablePeerAccess(owner));
        EQUAL(cuCtxDisablePeerAccess(owner), NOT_ENABLED);
        EQUAL(enable(owner, 0), ALREADY_ENABLED);
        OK(cuDevicePrimaryCtxReset_v2(1));
    }
}

CASE(a_grant_that_fails_says_so_and_can_be_repeated) {
    int (*enable)(Handle, unsigned) = drivers_own("cuCtxEnablePeerAccess");
    void (*refuse_peer)(void) = drivers_own("stand_in_refuse_peer");
    Handle user = start(1), owner = start(0), pool;
    CHECK(is_pooled(ordered(MIB, NULL)));
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    refuse_peer();
    EQUAL(cuMemPoolSetAccess(pool, &(Access){{1, 1}, 3}, 1), TOO_MANY_PEERS);
    OK(cuCtxSetCurrent(user));
    EQUAL(cuCtxDisablePeerAccess(owner), NOT_ENABLED);
    OK(cuMemPoolSetAccess(pool, &(Access){{1, 1}, 3}, 1));
    EQUAL(enable(owner, 0), ALREADY_ENABLED);
}

static int has_captured;

static void *capture_on_second_gpu(void *nothing) {
    start(1);
    Handle stream = new_stream(), graph;
    OK(cuStreamBeginCapture_v2(stream, RELAXED));
    OK(cuStreamEndCapture(stream, &graph));
    has_captured = 1;
    return nothing;
}

static void await_capture(void) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, capture_on_second_gpu, NULL));
    OK(pthread_join(thread, NULL));
}

CASE(a_capture_begins_while_a_free_waits_for_another_gpu) {
    void (*during_wait)(void (*)(void)) = drivers_own("stand_in_during_wait");
    start(0);
    Address block = plain(MIB);
    during_wait(await_capture);
    /* Ends a deadlock. */
    alarm(60);
    OK(cuMemFree_v2(block));
    CHECK(has_captured);
}

CASE(several_gpus_get_plain_regions) {
    int (*retain)(uint64_t *, Address) = drivers_own("cuMemRetainAllocationHandle");
    uint64_t page;
    start(0);
    Address block = plain(MIB);
    CHECK(is_pooled(block) && retain(&page, block) != 0);
}

/* `libcuda.so` is another file. */
CASE(the_program_has_its_own_driver) {
    start(0);
    Address block = plain(MIB);
    CHECK(is_pooled(block));
    check_usable(block, MIB, NULL);
}

CASE(a_capture_ends_with_its_stream_or_context) {
    start(0);
    Handle stream = new_stream();
    OK(cuStreamBeginCapture_v2(stream, RELAXED));
    OK(cuStreamDestroy_v2(stream));
    CHECK(is_pooled(plain(MIB)));

    Address block = ordered(MIB, stream = new_stream());
    keep_busy(block, MIB, stream);
    OK(cuMemFreeAsync(block, stream));
    OK(cuStreamBeginCapture_v2(stream, RELAXED));
    OK(cuDevicePrimaryCtxReset_v2(0));
    start(0);
    /* Time for anything that would still use the stream. */
    usleep(100000);
    CHECK(is_pooled(plain(MIB)));
}

CASE(a_function_with_other_arguments_is_left_alone) {
    int (*lookup)(const char *, void *, int, uint64_t) = dlsym(RTLD_DEFAULT, "cuGetProcAddress");
    int versions[] = {2000, 13000, 99000};
    for (int i = 0; i < 3; i++) {
        void *function;
        Dl_info place;
        OK(lookup("cuMemAlloc", &function, versions[i], 0));
        CHECK(dladdr(function, &place));
        EQUAL(strstr(place.dli_fname, "libcuda") != NULL, i != 1);
    }
}

/* The hooks do not see a stream join a capture. The stand-in has no joins, so it begins one unseen. */
CASE(a_stream_that_joined_a_capture_is_destroyed) {
    int (*join)(Handle, int) = drivers_own("cuStreamBeginCapture_v2");
    start(0);
    Handle stream = new_stream(), origin = new_stream(), graph;
    int (*leave)(Handle, Handle *) = drivers_own("cuStreamEndCapture");
    Address block = ordered(MIB, stream);
    keep_busy(block, MIB, stream);
    OK(cuMemFreeAsync(block, stream));
    OK(cuStreamBeginCapture_v2(origin, RELAXED));
    OK(join(stream, RELAXED));
    OK(cuStreamDestroy_v2(stream));
    OK(leave(stream, &graph));
    OK(cuStreamEndCapture(origin, &graph));
    EQUAL(new_stream(), stream);
    check_usable(plain(MIB), MIB, NULL);
}

CASE(only_managed_memory) {
    Address block;
    start(0);
    OK(cuMemAllocManaged(&block, MIB, 1));
}

CASE(only_a_context_of_its_own) {
    Handle context;
    OK(cuInit(0));
    OK(cuCtxCreate_v2(&context, 0, 0));
    plain(MIB);
}

CASE(only_a_look_at_the_devices) { OK(cuInit(0)); }

CASE(around_every_hook) {
    int (*retain)(Handle *, int) = drivers_own("cuDevicePrimaryCtxRetain");
    Handle context;
    OK(cuInit(0));
    OK(retain(&context, 0));
}

/* Copies of `layer.c` are preloaded: one in front of tightfit, and two behind it. */
CASE(rtld_next_counts_from_its_caller) {
    int (*layers)(void) = dlsym(RTLD_DEFAULT, "layers");
    CHECK(has_tightfit());
    EQUAL(layers(), 3);
}

int main(int count, char **arguments) {
    void (*run)(void) = count == 2 ? dlsym(RTLD_DEFAULT, arguments[1]) : NULL;
    CHECK(run);
    run();
}
