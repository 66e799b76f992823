/* The C ABI of tightfit._native, through which a framework's allocator reaches the process's pools.
 * It is private to the package, and may change with any version.
 *
 * Every call may be made from any thread, with or without the GIL. None unwinds. A call that fails
 * writes why to `error`, unless that is null, and leaves its other results untouched. A device is a
 * CUDA ordinal, and is opened by the first call that needs it. */

#ifndef TIGHTFIT_H
#define TIGHTFIT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TIGHTFIT_OK = 0,
  TIGHTFIT_OUT_OF_MEMORY = 1,
  TIGHTFIT_DEVICE_LOST = 2,
  TIGHTFIT_FAILED = 3
} tightfit_status;

typedef struct {
  char message[1024];
} tightfit_error;

typedef struct tightfit_stream tightfit_stream;
typedef struct tightfit_pool tightfit_pool;

/* Bytes, over all users of the device's pool. All are 0 for a device that is not open. */
typedef struct {
  uint64_t in_use;
  uint64_t pending;
  uint64_t reserved;
  uint64_t peak_reserved;
  uint64_t total_reserved; /* Ever taken from the device. */
  uint64_t limit;          /* The capacity, if there is no other. */
} tightfit_stats;

typedef enum { TIGHTFIT_FREE = 0, TIGHTFIT_PENDING = 1, TIGHTFIT_LIVE = 2 } tightfit_state;

/* A run of reserved bytes that are all in one state. A live one starts at its block's address, and
 * includes the guard behind it. A block's headroom is a free one. */
typedef struct {
  uint64_t address;
  uint64_t size;
  uint64_t pool; /* The id of its private pool, or 0. */
  tightfit_state state;
} tightfit_extent;

/* `handle` is a CUstream that stays valid until the result is closed. */
tightfit_status tightfit_stream_open(int device, uintptr_t handle, tightfit_stream** stream,
                                     tightfit_error* error);
/* Close a stream only after the blocks that it allocated or marked are freed. */
void tightfit_stream_close(tightfit_stream* stream);

/* A private pool for graphs. Open it before the capture begins. Its blocks may outlive it. */
tightfit_status tightfit_pool_open(int device, tightfit_pool** pool, tightfit_error* error);
uint64_t tightfit_pool_id(const tightfit_pool* pool);
void tightfit_pool_close(tightfit_pool* pool);

/* At a multiple of 512. `pool` may be null. Zero bytes give address 0. */
tightfit_status tightfit_allocate(const tightfit_stream* stream, const tightfit_pool* pool,
                                  uint64_t bytes, uint64_t* address, tightfit_error* error);
/* The block's free will also wait for `stream`. */
tightfit_status tightfit_mark_use(const tightfit_stream* stream, uint64_t address,
                                  tightfit_error* error);
/* Frees behind the work queued so far. Address 0 is ignored. */
tightfit_status tightfit_free(int device, uint64_t address, tightfit_error* error);

tightfit_status tightfit_trim(int device, tightfit_error* error);
/* Limits the pool to a share of the device. It never lifts a limit set by TIGHTFIT. */
tightfit_status tightfit_set_fraction(int device, double fraction, tightfit_error* error);
/* Lets kernels on `peer` reach the device's pool. */
tightfit_status tightfit_allow_peer(int device, int peer, tightfit_error* error);

tightfit_status tightfit_get_stats(int device, tightfit_stats* stats, tightfit_error* error);
tightfit_status tightfit_reset_peaks(int device, tightfit_error* error);
/* Calls `visit`, which must not unwind, for each extent in order of address. */
tightfit_status tightfit_visit_extents(int device, void (*visit)(void*, const tightfit_extent*),
                                       void* context, tightfit_error* error);

#ifdef __cplusplus
}
#endif

#endif
