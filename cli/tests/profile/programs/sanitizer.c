// An NVTX tool that prints the memory calls it gets, and aborts at one that compute-sanitizer refuses.
// With NVTX's headers on the include path, its structures and numbers are checked against them.
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct { uint16_t revision, size; uint32_t kind; } Head;
typedef struct { size_t bytes; uint64_t start; } Range;
typedef struct { Head head; uint32_t usage, kind; size_t item; Range* range; uint64_t rest[2]; } Heap;
typedef struct { Head head; Range* heap; size_t count, item; Range* range; void* out; } Regions;
typedef struct { Head head; size_t count, item; uint64_t* start; } Gone;
typedef struct { size_t id, count; void** slots; } Segment;
typedef struct { uint16_t version, size, module, revision; size_t count; Segment* all; void* rest[2]; } Module;
typedef struct { size_t size; int (*slots_of)(int, void****, unsigned*); } Callbacks;
enum { REVISION = 0x0102, CALLBACKS = 1, CORE2 = 5, CREATE_DOMAIN = 12 };
enum { ADD_HEAP = 0, REMOVE_HEAP = 1, ADD_REGIONS = 3, REMOVE_REGIONS = 5 };

#if __has_include(<nvtx3/nvToolsExtMem.h>)
#include <nvtx3/nvToolsExtMem.h>
#define SAME(ours, field, theirs, their_field) \
    static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, field) == offsetof(theirs, their_field), #field)
#define EQUAL(ours, theirs) static_assert((int)ours == (int)theirs, #theirs)
SAME(Range, start, nvtxMemVirtualRangeDesc_t, ptr);
SAME(Heap, usage, nvtxMemHeapDesc_t, usage);
SAME(Heap, range, nvtxMemHeapDesc_t, typeSpecificDesc);
SAME(Regions, head.kind, nvtxMemRegionsRegisterBatch_t, regionType);
SAME(Regions, heap, nvtxMemRegionsRegisterBatch_t, heap);
SAME(Regions, count, nvtxMemRegionsRegisterBatch_t, regionCount);
SAME(Regions, range, nvtxMemRegionsRegisterBatch_t, regionDescElements);
SAME(Gone, count, nvtxMemRegionsUnregisterBatch_t, refCount);
SAME(Gone, start, nvtxMemRegionsUnregisterBatch_t, refElements);
SAME(Segment, slots, nvtxExtModuleSegment_t, functionSlots);
SAME(Module, revision, nvtxExtModuleInfo_t, compatId);
SAME(Module, all, nvtxExtModuleInfo_t, segments);
SAME(Callbacks, slots_of, NvtxExportTableCallbacks, GetModuleFunctionTable);
EQUAL(REVISION, NVTX_EXT_COMPATID_MEM);
EQUAL(CALLBACKS, NVTX_ETID_CALLBACKS);
EQUAL(CORE2, NVTX_CB_MODULE_CORE2);
EQUAL(CREATE_DOMAIN, NVTX_CBID_CORE2_DomainCreateA);
EQUAL(ADD_HEAP, NVTX3EXT_CBID_nvtxMemHeapRegister);
EQUAL(REMOVE_HEAP, NVTX3EXT_CBID_nvtxMemHeapUnregister);
EQUAL(ADD_REGIONS, NVTX3EXT_CBID_nvtxMemRegionsRegister);
EQUAL(REMOVE_REGIONS, NVTX3EXT_CBID_nvtxMemRegionsUnregister);
#endif

#define CHECK_HEAD(call, its_kind) \
    assert(domain == heaps && call->head.revision == REVISION && call->head.size == sizeof *call && call->head.kind == its_kind)

static Range heaps[64];
static int heap_count;

static void* create_domain(const char* name) {
    printf("domain %s\n", name);
    return heaps;
}

static Range* add_heap(void* domain, Heap* call) {
    CHECK_HEAD(call, 0);
    assert(call->usage == 1 && call->kind == 1 && call->item == sizeof(Range) && heap_count < 64);
    // It must be one whole allocation of the driver's. The C library's `dlsym` finds the real call.
    void* (*find)(void*, const char*) = dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
    int (*range_of)(uint64_t*, size_t*, uint64_t) = find(dlopen("libcuda.so.1", RTLD_NOW), "cuMemGetAddressRange_v2");
    Range real;
    assert(range_of(&real.start, &real.bytes, call->range->start) == 0);
    assert(real.start == call->range->start && real.bytes == call->range->bytes);
    heaps[heap_count] = real;
    return &heaps[heap_count++];
}

static void remove_heap(void* domain, Range* heap) {
    assert(domain == heaps && heap->bytes > 0);
    heap->bytes = 0;
}

static void add_regions(void* domain, Regions* call) {
    CHECK_HEAD(call, 1);
    Range block = *call->range, heap = *call->heap;
    assert(call->count == 1 && call->item == sizeof block && !call->out);
    assert(heap.start <= block.start && block.start + block.bytes <= heap.start + heap.bytes);
    printf("add %lu %zu\n", block.start, block.bytes);
}

static void remove_regions(void* domain, Gone* call) {
    CHECK_HEAD(call, 1);
    assert(call->count == 1 && call->item == sizeof(uint64_t));
    printf("remove %lu\n", *call->start);
}

int InitializeInjectionNvtx2(const void* (*table)(uint32_t)) {
    void*** slots;
    unsigned count;
    assert(((const Callbacks*)table(CALLBACKS))->slots_of(CORE2, &slots, &count));
    assert(count > CREATE_DOMAIN && !slots[0] && slots[count - 1] && !slots[count]);
    *slots[CREATE_DOMAIN] = create_domain;
    return 1;
}

int InitializeInjectionNvtxExtension(Module* module) {
    assert(module->version == 3 && module->size == sizeof *module && module->module == 1);
    assert(module->revision == REVISION && module->count == 1 && module->all->count > REMOVE_REGIONS);
    void** slots = module->all->slots;
    slots[ADD_HEAP] = add_heap, slots[REMOVE_HEAP] = remove_heap;
    slots[ADD_REGIONS] = add_regions, slots[REMOVE_REGIONS] = remove_regions;
    return 1;
}
