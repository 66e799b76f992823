/* Each case returns the first condition that did not hold, or null. test_abi.py runs them. */

#include <pthread.h>
#include <stddef.h>
#include <string.h>

#include "tightfit.h"

#define TEXT(x) #x
#define AT(line) TEXT(line)
#define CHECK(condition) \
  if (!(condition)) return "line " AT(__LINE__) ": " #condition
#define OK(call) CHECK((call) == TIGHTFIT_OK)
#define MIB (UINT64_C(1) << 20)

static tightfit_error error;

static tightfit_stream* stream_of(int device, uintptr_t handle) {
  tightfit_stream* stream = NULL;
  tightfit_stream_open(device, handle, &stream, NULL);
  return stream;
}

static uint64_t block(const tightfit_stream* stream, const tightfit_pool* pool, uint64_t bytes) {
  uint64_t address = 0;
  tightfit_allocate(stream, pool, bytes, &address, NULL);
  return address;
}

static tightfit_stats stats_of(int device) {
  tightfit_stats stats;
  memset(&stats, 0xFF, sizeof stats);
  tightfit_get_stats(device, &stats, NULL);
  return stats;
}

const char* blocks_are_aligned_counted_and_trimmed(void) {
  CHECK(stats_of(0).limit == 0);
  tightfit_stream* stream = stream_of(0, 0);
  uint64_t a = block(stream, NULL, 1), b = block(stream, NULL, 513), none = 1;
  CHECK(a && b && a % 512 == 0 && b % 512 == 0);
  OK(tightfit_allocate(stream, NULL, 0, &none, NULL));
  CHECK(none == 0);
  CHECK(stats_of(0).in_use == 1536 && stats_of(0).reserved == 2 * MIB);
  OK(tightfit_free(0, 0, NULL));
  OK(tightfit_free(0, a, NULL));
  OK(tightfit_free(0, b, NULL));
  tightfit_stream_close(stream);
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).reserved == 0 && stats_of(0).peak_reserved == 2 * MIB);
  OK(tightfit_reset_peaks(0, NULL));
  CHECK(stats_of(0).peak_reserved == 0 && stats_of(0).total_reserved == 2 * MIB);
  return NULL;
}

const char* bad_calls_say_why(void) {
  tightfit_stream *stream = stream_of(0, 0), *untouched = NULL;
  int absent[] = {-1, 2, 1000};
  for (size_t i = 0; i < sizeof absent / sizeof *absent; ++i) {
    CHECK(tightfit_stream_open(absent[i], 0, &untouched, &error) == TIGHTFIT_FAILED);
    CHECK(!untouched && strstr(error.message, "no "));
  }
  uint64_t address = block(stream, NULL, 1);
  OK(tightfit_free(0, address, NULL));
  CHECK(tightfit_free(0, address, &error) == TIGHTFIT_FAILED);
  CHECK(strstr(error.message, "freed already"));
  CHECK(tightfit_mark_use(stream, address, NULL) == TIGHTFIT_FAILED);
  CHECK(tightfit_set_fraction(0, 1.5, &error) == TIGHTFIT_FAILED && strstr(error.message, "1.5"));
  tightfit_stream_close(NULL);
  tightfit_pool_close(NULL);
  return NULL;
}

const char* running_out_is_told_apart_and_survived(void) {
  tightfit_stream* stream = stream_of(0, 0);
  uint64_t held = block(stream, NULL, 6 * MIB), address = 7;
  CHECK(tightfit_allocate(stream, NULL, 4 * MIB, &address, &error) == TIGHTFIT_OUT_OF_MEMORY);
  CHECK(address == 7 && strstr(error.message, "the pool is full"));
  CHECK(tightfit_allocate(stream, NULL, UINT64_MAX, &address, &error) == TIGHTFIT_OUT_OF_MEMORY);
  CHECK(strstr(error.message, "can never fit"));
  OK(tightfit_free(0, held, NULL));
  OK(tightfit_allocate(stream, NULL, 8 * MIB, &address, NULL));
  OK(tightfit_free(0, address, NULL));
  return NULL;
}

const char* a_fraction_lowers_the_limit_and_never_lifts_it(void) {
  tightfit_stream* stream = stream_of(0, 0);
  OK(tightfit_set_fraction(0, 0.125, NULL));
  CHECK(stats_of(0).limit == 10240 * MIB && !block(stream, NULL, 10241 * MIB));
  OK(tightfit_set_fraction(0, 1, NULL));
  CHECK(stats_of(0).limit == 40960 * MIB);
  uint64_t address = block(stream, NULL, 10241 * MIB);
  CHECK(address);
  OK(tightfit_free(0, address, NULL));
  return NULL;
}

const char* a_marked_block_waits_for_its_other_stream(void) {
  tightfit_stream *own = stream_of(0, 0), *other = stream_of(0, 0x100);
  uint64_t address = block(own, NULL, 512);
  OK(tightfit_mark_use(other, address, NULL));
  OK(tightfit_free(0, address, NULL));
  tightfit_stream_close(other);
  CHECK(stats_of(0).pending == 512);
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).pending == 0 && stats_of(0).reserved == 0);
  return NULL;
}

typedef struct {
  uint64_t bytes[3], end, pool, in_pool;
  int is_unordered;
} tally;

static void count(void* context, const tightfit_extent* extent) {
  tally* sum = context;
  sum->bytes[extent->state] += extent->size;
  sum->in_pool += sum->pool && extent->pool == sum->pool ? extent->size : 0;
  sum->is_unordered |= extent->address < sum->end;
  sum->end = extent->address + extent->size;
}

const char* a_private_pool_keeps_its_memory(void) {
  tightfit_stream* stream = stream_of(0, 0);
  tightfit_pool* pool = NULL;
  OK(tightfit_pool_open(0, &pool, NULL));
  uint64_t kept = block(stream, pool, 2 * MIB);
  OK(tightfit_free(0, kept, NULL));
  uint64_t other = block(stream, NULL, 2 * MIB);
  CHECK(other && other != kept);
  OK(tightfit_free(0, other, NULL));
  OK(tightfit_trim(0, NULL));
  tally sum = {.pool = tightfit_pool_id(pool)};
  OK(tightfit_visit_extents(0, count, &sum, NULL));
  CHECK(stats_of(0).reserved == 2 * MIB && sum.in_pool == 2 * MIB);
  CHECK(block(stream, pool, 2 * MIB) == kept);
  tightfit_pool_close(pool);
  OK(tightfit_free(0, kept, NULL));
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).reserved == 0);
  return NULL;
}

const char* extents_add_up_even_when_pages_have_moved(void) {
  tightfit_stream* stream = stream_of(0, 0);
  uint64_t blocks[4];
  for (int i = 0; i < 4; ++i) blocks[i] = block(stream, NULL, 100 * MIB);
  OK(tightfit_free(0, blocks[0], NULL));
  OK(tightfit_free(0, blocks[2], NULL));
  blocks[0] = block(stream, NULL, 150 * MIB);
  blocks[2] = 0;
  CHECK(stats_of(0).reserved == 400 * MIB);
  tally sum = {0};
  OK(tightfit_visit_extents(0, count, &sum, NULL));
  CHECK(sum.bytes[TIGHTFIT_LIVE] == 350 * MIB && sum.bytes[TIGHTFIT_FREE] == 50 * MIB);
  CHECK(!sum.is_unordered);
  for (int i = 0; i < 4; ++i) OK(tightfit_free(0, blocks[i], NULL));
  return NULL;
}

const char* live_extents_leave_out_the_headroom_of_growing_blocks(void) {
  tightfit_stream* stream = stream_of(0, 0);
  uint64_t blocks[16] = {0};
  for (int i = 0; i < 16 * 20; ++i) {
    uint64_t longer = block(stream, NULL, 2 * MIB + i / 16 * 1024);
    OK(tightfit_free(0, blocks[i % 16], NULL));
    blocks[i % 16] = longer;
  }
  tally sum = {0};
  OK(tightfit_visit_extents(0, count, &sum, NULL));
  CHECK(sum.bytes[TIGHTFIT_LIVE] == stats_of(0).in_use && !sum.is_unordered);
  CHECK(sum.bytes[TIGHTFIT_LIVE] + sum.bytes[TIGHTFIT_FREE] == stats_of(0).reserved);
  for (int i = 0; i < 16; ++i) OK(tightfit_free(0, blocks[i], NULL));
  return NULL;
}

const char* devices_have_pools_of_their_own(void) {
  uint64_t address = block(stream_of(1, 0), NULL, MIB);
  CHECK(stats_of(1).in_use == MIB && stats_of(0).in_use == 0);
  OK(tightfit_allow_peer(1, 0, NULL));
  CHECK(tightfit_free(0, address, NULL) == TIGHTFIT_FAILED);
  CHECK(tightfit_mark_use(stream_of(0, 0), address, NULL) == TIGHTFIT_FAILED);
  OK(tightfit_free(1, address, NULL));
  return NULL;
}

static void* churn(void* handle) {
  for (uint64_t i = 1; i <= 500; ++i) {
    tightfit_stream* stream = stream_of(0, (uintptr_t)handle);
    uint64_t address = block(stream, NULL, i * 4096);
    CHECK(address);
    OK(tightfit_free(0, address, NULL));
    tightfit_stream_close(stream);
  }
  return NULL;
}

const char* threads_share_a_pool(void) {
  pthread_t threads[4];
  void* failure = NULL;
  for (uintptr_t i = 0; i < 4; ++i) {
    CHECK(pthread_create(&threads[i], NULL, churn, (void*)(0x100 + i % 2)) == 0);
  }
  for (int i = 0; i < 4 && !failure; ++i) pthread_join(threads[i], &failure);
  return failure;
}

const char* a_lost_device_fails_every_allocation(void) {
  uint64_t address;
  CHECK(tightfit_allocate(stream_of(0, 0), NULL, 1, &address, &error) == TIGHTFIT_DEVICE_LOST);
  CHECK(strstr(error.message, "lost"));
  return NULL;
}
