/* As much of cuda.h as the cases use, so that they build without a toolkit, and what they all share. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef uint64_t Address;
typedef void *Handle;
typedef struct { int kind, id; } Location;
typedef struct { int kind, handle_types; Location location; char rest[72]; } Properties;
typedef struct { Location location; int flags; } Access;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, ALREADY_ENABLED = 704, NOT_ENABLED,
       TOO_MANY_PEERS = 711, NOT_SUPPORTED = 801 };
enum { CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER, BUFFER_ID = 7, IS_MANAGED, ORDINAL };
enum { RANGE_START = 11, RANGE_SIZE, POOL_HANDLE = 17 };
enum { RESERVED = 5, USED = 7, PEAK_USED };
enum { GLOBAL = 0, RELAXED = 2 };
#define MIB ((size_t)1 << 20)
#define PER_THREAD ((Handle)2)

int cuInit(unsigned), cuDeviceTotalMem_v2(size_t *, int), cuMemGetInfo_v2(size_t *, size_t *);
int cuDevicePrimaryCtxRetain(Handle *, int), cuDevicePrimaryCtxGetState(int, unsigned *, int *);
int cuDevicePrimaryCtxRelease_v2(int), cuDevicePrimaryCtxReset_v2(int);
int cuCtxCreate_v2(Handle *, unsigned, int), cuCtxDestroy_v2(Handle), cuCtxSetCurrent(Handle);
int cuCtxSynchronize(void), cuCtxEnablePeerAccess(Handle, unsigned), cuCtxDisablePeerAccess(Handle);
int cuDeviceGetDevResource(int, void *, int), cuDevResourceGenerateDesc(Handle *, void *, unsigned);
int cuGreenCtxCreate(Handle *, Handle, int, unsigned), cuGreenCtxDestroy(Handle);
int cuStreamCreate(Handle *, unsigned), cuStreamDestroy_v2(Handle), cuStreamSynchronize(Handle);
int cuEventCreate(Handle *, unsigned), cuEventRecord(Handle, Handle), cuEventQuery(Handle);
int cuStreamWaitEvent(Handle, Handle, unsigned);
int cuStreamBeginCapture_v2(Handle, int), cuStreamEndCapture(Handle, Handle *);
int cuMemAlloc_v2(Address *, size_t), cuMemFree_v2(Address);
int cuMemAllocPitch_v2(Address *, size_t *, size_t, size_t, unsigned);
int cuMemAllocManaged(Address *, size_t, unsigned);
int cuMemAllocAsync(Address *, size_t, Handle), cuMemFreeAsync(Address, Handle);
int cuMemAllocAsync_ptsz(Address *, size_t, Handle), cuMemFreeAsync_ptsz(Address, Handle);
int cuMemAllocFromPoolAsync(Address *, size_t, Handle, Handle);
int cuMemPoolCreate(Handle *, const Properties *), cuDeviceSetMemPool(int, Handle);
int cuDeviceGetDefaultMemPool(Handle *, int), cuMemPoolTrimTo(Handle, size_t);
int cuMemPoolGetAttribute(Handle, int, void *), cuMemPoolSetAttribute(Handle, int, void *);
int cuMemPoolDestroy(Handle), cuPointerSetAttribute(const void *, int, Address);
int cuMemPoolSetAccess(Handle, const Access *, size_t);
int cuMemGetAddressRange_v2(Address *, size_t *, Address), cuIpcGetMemHandle(void *, Address);
int cuPointerGetAttribute(void *, int, Address), cuPointerGetAttributes(unsigned, int *, void **, Address);
int cuMemsetD8Async(Address, unsigned char, size_t, Handle);
int cuMemcpyDtoHAsync_v2(void *, Address, size_t, Handle);
int cuMemAddressReserve(Address *, size_t, size_t, Address, uint64_t);
int cuMemCreate(uint64_t *, size_t, const Properties *, uint64_t), cuMemRelease(uint64_t);
int cuMemMap(Address, size_t, size_t, uint64_t, uint64_t), cuMemUnmap(Address, size_t);
int cuMemSetAccess(Address, size_t, const Access *, size_t);
int cuMemGetAccess(uint64_t *, const Location *, Address);
int cuMemRetainAllocationHandle(uint64_t *, Address);

#define EQUAL(found, expected) equal(__FILE__, __LINE__, #found, (uint64_t)(found), (uint64_t)(expected))
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
/* For what must be the same with and without tightfit, whatever it is. */
#define SHOW(value) printf("%s: %llu\n", #value, (unsigned long long)(value))

/* Defines a function that `main` finds by its name. */
#define CASE(name) void name(void); void name(void)

static const Properties ON_GPU = {.kind = 1, .location = {1, 0}};

static inline void equal(const char *file, int line, const char *what, uint64_t found, uint64_t expected) {
    if (found == expected) return;
    fprintf(stderr, "%s:%d: %s is %llu, not %llu\n", file, line, what, (unsigned long long)found,
            (unsigned long long)expected);
    exit(1);
}

static inline Handle start(int device) {
    Handle context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    return context;
}

static inline Handle new_stream(void) {
    Handle stream;
    OK(cuStreamCreate(&stream, 1));
    return stream;
}

static inline Address plain(size_t bytes) {
    Address block;
    OK(cuMemAlloc_v2(&block, bytes));
    return block;
}

static inline Address ordered(size_t bytes, Handle stream) {
    Address block;
    OK(cuMemAllocAsync(&block, bytes, stream));
    return block;
}

static inline uint64_t attribute(int which, Address address) {
    uint64_t value = 0;
    OK(cuPointerGetAttribute(&value, which, address));
    return value;
}

/* The driver's own ids are small. */
static inline int is_pooled(Address block) { return attribute(BUFFER_ID, block) >> 48 != 0; }

static inline int has_tightfit(void) { return dlsym(RTLD_DEFAULT, "tightfit_preload_caught") != NULL; }

static inline size_t left(void) {
    size_t free, total;
    OK(cuMemGetInfo_v2(&free, &total));
    return free;
}

static inline unsigned char byte_at(Address address, Handle stream) {
    unsigned char byte = 0;
    OK(cuMemcpyDtoHAsync_v2(&byte, address, 1, stream));
    OK(cuStreamSynchronize(stream));
    return byte;
}

/* Work that a real GPU is still at when the host has gone on. */
static inline void keep_busy(Address block, size_t bytes, Handle stream) {
    for (int round = 0; round < 100; round++) OK(cuMemsetD8Async(block, 0xAA, bytes, stream));
}

/* Fails if earlier work still writes there. */
static inline void check_usable(Address block, size_t bytes, Handle stream) {
    OK(cuMemsetD8Async(block, 7, bytes, stream));
    OK(cuCtxSynchronize());
    EQUAL(byte_at(block, stream), 7);
    EQUAL(byte_at(block + bytes - 1, stream), 7);
}

static inline void order(Handle first, Handle then) {
    Handle event;
    OK(cuEventCreate(&event, 2));
    OK(cuEventRecord(event, first));
    OK(cuStreamWaitEvent(then, event, 0));
}
