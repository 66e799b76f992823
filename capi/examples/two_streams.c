/* Allocates on one stream, lends the block to another, runs out of memory, and trims.
 *
 *   cc two_streams.c $(pkg-config --cflags --libs tightfit) -o two_streams
 *   ./two_streams                          on GPU 0
 *   TIGHTFIT=backend=mock ./two_streams    without a GPU */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <tightfit.h>

#define MIB ((size_t)1 << 20)
/* cudaStreamPerThread, which saves this example the need for CUDA's headers. */
#define PER_THREAD ((struct CUstream_st*)2)

static void check(tightfit_status status) {
  if (status == TIGHTFIT_OK) return;
  fprintf(stderr, "%s\n", tightfit_last_error());
  exit(1);
}

int main(void) {
  check(tightfit_configure("limit=256MiB"));
  tightfit_stream *compute, *copy;
  check(tightfit_stream_open(0, NULL, &compute));
  check(tightfit_stream_open(0, PER_THREAD, &copy));

  void *batch, *too_much;
  check(tightfit_allocate(copy, 200 * MIB, &batch));
  /* Upload on `copy` here, make `compute` wait for it, and launch on `compute`. */
  check(tightfit_mark_use(compute, batch));

  if (tightfit_allocate(compute, 100 * MIB, &too_much) != TIGHTFIT_OUT_OF_MEMORY) return 1;
  printf("as expected: %s\n", tightfit_last_error());

  /* It returns at once. The memory is reused once both streams are done with it. */
  check(tightfit_free(batch));
  check(tightfit_stream_close(copy));
  check(tightfit_stream_close(compute));

  tightfit_stats stats;
  uint64_t released;
  check(tightfit_trim(0, &released));
  check(tightfit_get_stats(0, &stats, sizeof stats));
  printf("peak %" PRIu64 " MiB, released %" PRIu64 " MiB, reserved %" PRIu64 " MiB\n",
         stats.peak_reserved / MIB, released / MIB, stats.reserved / MIB);
  return 0;
}
