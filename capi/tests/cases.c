/* The C API, from a program that knows only the header: `cases NAME`. from_c.rs runs each case. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <tightfit.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
  do {                                                                                    \
    if (condition) break;                                                                 \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, tightfit_last_error());   \
    exit(1);                                                                              \
  } while (0)
#define OK(call) CHECK((call) == TIGHTFIT_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(tightfit_last_error(), words))
#define MIB (UINT64_C(1) << 20)
/* cudaStreamPerThread. */
#define OTHER 2

static tightfit_stream* stream_of(int device, uintptr_t handle) {
  tightfit_stream* stream;
  OK(tightfit_stream_open(device, (struct CUstream_st*)handle, &stream));
  return stream;
}

static void* block(const tightfit_stream* stream, size_t bytes) {
  void* start;
  OK(tightfit_allocate(stream, bytes, &start));
  return start;
}

static tightfit_stats stats_of(int device) {
  tightfit_stats stats;
  memset(&stats, 0xFF, sizeof stats);
  OK(tightfit_get_stats(device, &stats, sizeof stats));
  return stats;
}

static void blocks_are_aligned_counted_and_trimmed(void) {
  CHECK(tightfit_version() == TIGHTFIT_VERSION && stats_of(0).limit == 0 && !*tightfit_last_error());
  tightfit_stream* stream = stream_of(0, 0);
  void *a = block(stream, 1), *b;
  OK(tightfit_allocate_aligned(stream, 257, 4096, &b));
  CHECK(a && (uintptr_t)a % 256 == 0 && (uintptr_t)b % 4096 == 0 && !block(stream, 0));
  OK(tightfit_free(block(stream, 1000)));
  tightfit_stats stats = stats_of(0);
  CHECK(stats.allocations == 3 && stats.live_allocations == 2 && stats.pending == 0);
  CHECK(stats.requested == 258 && stats.in_use == 768 && stats.reserved == 2 * MIB);
  CHECK(stats.peak_requested == 1258 && stats.peak_in_use == 1792);
  CHECK(stats.largest_free_block == 2 * MIB - 4608 && stats.limit > 1024 * MIB);
  OK(tightfit_free(NULL));
  OK(tightfit_free(a));
  OK(tightfit_free(b));
  OK(tightfit_stream_synchronize(stream));
  OK(tightfit_stream_close(stream));
  uint64_t released;
  OK(tightfit_trim(0, &released));
  CHECK(released == 2 * MIB && stats_of(0).reserved == 0 && stats_of(0).peak_reserved == 2 * MIB);
  OK(tightfit_reset_peaks(0));
  CHECK(stats_of(0).peak_reserved == 0);
}

static void older_and_newer_headers_get_their_own_size_of_statistics(void) {
  block(stream_of(0, 0), 1);
  struct {
    tightfit_stats known;
    uint64_t later;
  } wide;
  memset(&wide, 0xFF, sizeof wide);
  OK(tightfit_get_stats(0, &wide.known, 2 * sizeof(uint64_t)));
  CHECK(wide.known.live_allocations == 1 && wide.known.requested == UINT64_MAX);
  OK(tightfit_get_stats(0, &wide.known, sizeof wide));
  CHECK(wide.known.requested == 1 && wide.later == 0);
}

static void bad_calls_say_why(void) {
  FAILS(tightfit_free(&(int){0}), TIGHTFIT_INVALID_ARGUMENT, "did not come from");
  tightfit_stream *stream = stream_of(0, 0), *untouched = NULL;
  int absent[] = {-1, 63, 1000};
  for (size_t i = 0; i < sizeof absent / sizeof *absent; ++i) {
    FAILS(tightfit_stream_open(absent[i], NULL, &untouched), TIGHTFIT_INVALID_ARGUMENT, "no GPU");
  }
  void* start = block(stream, 1);
  OK(tightfit_free(start));
  FAILS(tightfit_free(start), TIGHTFIT_INVALID_ARGUMENT, "freed already");
  FAILS(tightfit_mark_use(stream, start), TIGHTFIT_INVALID_ARGUMENT, "freed already");
  FAILS(tightfit_allocate_aligned(stream, 1, 3, &start), TIGHTFIT_INVALID_ARGUMENT, "align to 3");
  FAILS(tightfit_set_limit(0, 1), TIGHTFIT_INVALID_ARGUMENT, "holds nothing");
  FAILS(tightfit_trim(-1, NULL), TIGHTFIT_INVALID_ARGUMENT, "no GPU -1");
  FAILS(tightfit_allocate(NULL, 1, &start), TIGHTFIT_INVALID_ARGUMENT, "`stream` is null");
  FAILS(tightfit_allocate(stream, 1, NULL), TIGHTFIT_INVALID_ARGUMENT, "`block` is null");
  FAILS(tightfit_private_pool_allocate(NULL, stream, 1, &start), TIGHTFIT_INVALID_ARGUMENT, "`pool` is");
  FAILS(tightfit_get_stats(0, NULL, 8), TIGHTFIT_INVALID_ARGUMENT, "`stats` is null");
  OK(tightfit_stream_close(NULL));
  tightfit_private_pool_destroy(NULL);
  CHECK(!untouched && stats_of(0).live_allocations == 0);
}

static void settings_come_first_and_the_variable_wins(void) {
  FAILS(tightfit_configure(NULL), TIGHTFIT_INVALID_ARGUMENT, "null");
  FAILS(tightfit_configure("limt=1GiB"), TIGHTFIT_INVALID_ARGUMENT, "did you mean \"limit\"");
  FAILS(tightfit_configure("trace=\xff"), TIGHTFIT_INVALID_ARGUMENT, "UTF-8");
  OK(tightfit_configure("limit=1GiB,preallocate=4MiB"));
  stream_of(0, 0);
  CHECK(stats_of(0).limit == 8 * MIB && stats_of(0).reserved == 4 * MIB);
  FAILS(tightfit_configure("guard"), TIGHTFIT_INVALID_ARGUMENT, "before its first use");
}

static void running_out_is_told_apart_and_survived(void) {
  tightfit_stream* stream = stream_of(0, 0);
  void *held = block(stream, 6 * MIB), *untouched = &held;
  FAILS(tightfit_allocate(stream, 4 * MIB, &untouched), TIGHTFIT_OUT_OF_MEMORY, "the pool is full");
  FAILS(tightfit_allocate(stream, SIZE_MAX, &untouched), TIGHTFIT_OUT_OF_MEMORY, "can never fit");
  CHECK(untouched == &held);
  OK(tightfit_free(held));
  block(stream, 8 * MIB);
  OK(tightfit_set_limit(0, 16 * MIB));
  block(stream, 8 * MIB);
}

static void a_marked_block_waits_for_its_other_stream(void) {
  tightfit_stream *own = stream_of(0, 0), *other = stream_of(0, OTHER);
  void* start = block(own, 512);
  OK(tightfit_mark_use(other, start));
  OK(tightfit_stream_close(other));
  OK(tightfit_free(start));
  CHECK(stats_of(0).pending == 512);
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).pending == 0 && stats_of(0).reserved == 0);
}

static void a_private_pool_keeps_its_memory(void) {
  tightfit_stream* stream = stream_of(0, 0);
  tightfit_private_pool* pool;
  void *kept, *again;
  OK(tightfit_private_pool_create(0, &pool));
  OK(tightfit_private_pool_allocate(pool, stream, 2 * MIB, &kept));
  OK(tightfit_free(kept));
  void* other = block(stream, 2 * MIB);
  OK(tightfit_free(other));
  OK(tightfit_trim(0, NULL));
  OK(tightfit_private_pool_allocate(pool, stream, 2 * MIB, &again));
  CHECK(other != kept && again == kept && stats_of(0).reserved == 2 * MIB);
  tightfit_private_pool_destroy(pool);
  OK(tightfit_free(kept));
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).reserved == 0);
}

static void devices_have_pools_of_their_own(void) {
  void *second = block(stream_of(1, 0), MIB), *first = block(stream_of(0, 0), 2 * MIB);
  CHECK(stats_of(1).in_use == MIB && stats_of(0).in_use == 2 * MIB);
  OK(tightfit_allow_peer(1, 0));
  FAILS(tightfit_mark_use(stream_of(0, 0), second), TIGHTFIT_INVALID_ARGUMENT, "this runtime");
  tightfit_private_pool* pool;
  OK(tightfit_private_pool_create(1, &pool));
  FAILS(tightfit_private_pool_allocate(pool, stream_of(0, 0), 1, &first), TIGHTFIT_INVALID_ARGUMENT, "another");
  OK(tightfit_free(second));
  OK(tightfit_free(first));
  CHECK(stats_of(1).in_use == 0 && stats_of(0).in_use == 0);
}

static void* churn(void* handle) {
  for (size_t i = 1; i <= 500; ++i) {
    tightfit_stream* stream = stream_of(0, (uintptr_t)handle);
    OK(tightfit_free(block(stream, i * 4096)));
    OK(tightfit_stream_close(stream));
  }
  CHECK(!*tightfit_last_error());
  return NULL;
}

static void threads_share_a_pool_but_no_message(void) {
  pthread_t threads[4];
  CHECK(tightfit_trim(-1, NULL) != TIGHTFIT_OK);
  for (uintptr_t i = 0; i < 4; ++i) {
    CHECK(pthread_create(&threads[i], NULL, churn, (void*)(i % 2 * OTHER)) == 0);
  }
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
  CHECK(stats_of(0).allocations == 2000 && stats_of(0).live_allocations == 0);
}

static void a_forked_child_frees_nothing_and_gets_nothing(void) {
  tightfit_stream* stream = stream_of(0, 0);
  void* inherited = block(stream, 1);
  pid_t child = fork();
  if (child == 0) {
    OK(tightfit_free(inherited));
    FAILS(tightfit_allocate(stream, 1, &inherited), TIGHTFIT_DEVICE_LOST, "forked child");
    OK(tightfit_stream_close(stream));
    exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(tightfit_free(inherited));
}

static void a_tag_overflows_sleeps_and_wakes(void) {
  OK(tightfit_configure("limit=8MiB,overflow=8MiB"));
  tightfit_stream* stream = stream_of(0, 0);
  void *plain = block(stream, 4 * MIB), *refused;
  FAILS(tightfit_set_tag("a b"), TIGHTFIT_INVALID_ARGUMENT, "cannot name a tag");
  OK(tightfit_set_tag("kv"));
  block(stream, 6 * MIB);
  CHECK(stats_of(0).host_in_use == 2 * MIB && stats_of(0).reserved == 8 * MIB);
  OK(tightfit_free(plain));
  uint64_t moved;
  OK(tightfit_set_cold(0, "kv", 0));
  OK(tightfit_rebalance(0, &moved));
  CHECK(moved == 2 * MIB && stats_of(0).host_in_use == 0);
  FAILS(tightfit_sleep(0, "vk", 1), TIGHTFIT_INVALID_ARGUMENT, "has had the tag");
  OK(tightfit_sleep(0, "kv", 1));
  FAILS(tightfit_allocate(stream, 1, &refused), TIGHTFIT_ASLEEP, "kv is asleep");
  OK(tightfit_set_tag(NULL));
  plain = block(stream, 4 * MIB);
  tightfit_stats own;
  OK(tightfit_get_tag_stats(0, "kv", &own, sizeof own));
  CHECK(own.in_use == 6 * MIB && own.asleep == 6 * MIB && own.host == 6 * MIB && !own.reserved);
  FAILS(tightfit_wake(0, NULL), TIGHTFIT_OUT_OF_MEMORY, "6 MiB requested");
  OK(tightfit_free(plain));
  OK(tightfit_wake(0, "kv"));
  CHECK(stats_of(0).asleep == 0 && stats_of(0).reserved == 6 * MIB);
}

static void a_growable_block_keeps_its_address(void) {
  tightfit_stream* stream = stream_of(0, 0);
  tightfit_growable* cache;
  void *empty, *grown;
  OK(tightfit_growable_create(stream, 64 * MIB, &cache));
  OK(tightfit_growable_use(cache, stream, &empty));
  OK(tightfit_growable_resize(cache, 7 * MIB));
  FAILS(tightfit_growable_resize(cache, 9 * MIB), TIGHTFIT_OUT_OF_MEMORY, "full");
  FAILS(tightfit_growable_resize(cache, 65 * MIB), TIGHTFIT_INVALID_ARGUMENT, "at most");
  OK(tightfit_growable_use(cache, stream_of(0, OTHER), &grown));
  CHECK(grown && grown == empty && stats_of(0).in_use == 7 * MIB);
  FAILS(tightfit_free(grown), TIGHTFIT_INVALID_ARGUMENT, "owned by a buffer");
  OK(tightfit_growable_resize(cache, 1));
  OK(tightfit_free(block(stream, 6 * MIB)));
  tightfit_growable_destroy(cache);
  OK(tightfit_trim(0, NULL));
  CHECK(stats_of(0).reserved == 0);
}

static void without_a_gpu_it_says_so(void) {
  tightfit_stream* stream;
  FAILS(tightfit_stream_open(0, NULL, &stream), TIGHTFIT_UNAVAILABLE, "no usable device");
}

#define RUN(name) \
  if (strcmp(arguments[1], #name) == 0) return name(), 0

int main(int count, char** arguments) {
  CHECK(count == 2);
  RUN(blocks_are_aligned_counted_and_trimmed);
  RUN(older_and_newer_headers_get_their_own_size_of_statistics);
  RUN(bad_calls_say_why);
  RUN(settings_come_first_and_the_variable_wins);
  RUN(running_out_is_told_apart_and_survived);
  RUN(a_marked_block_waits_for_its_other_stream);
  RUN(a_private_pool_keeps_its_memory);
  RUN(devices_have_pools_of_their_own);
  RUN(threads_share_a_pool_but_no_message);
  RUN(a_forked_child_frees_nothing_and_gets_nothing);
  RUN(a_tag_overflows_sleeps_and_wakes);
  RUN(a_growable_block_keeps_its_address);
  RUN(without_a_gpu_it_says_so);
  CHECK(!"there is no such case");
}
