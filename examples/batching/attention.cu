// A cache is [token][head][key, value][WIDTH]. model.rs has the same on the host.

const int WIDTH = 128, WARPS = WIDTH / 32, EACH = WIDTH / 32;
enum Kind { KEY, VALUE, QUERY };

struct Row {
  float* cache;
  unsigned long long tokens, id;
};

// Stands in for the model's projections.
__device__ float feature(unsigned id, unsigned token, unsigned head, Kind kind, unsigned at) {
  unsigned x = id * 0x9E3779B1u + ((token * 64 + head) * 4 + kind) * WIDTH + at;
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return (x >> 8) / 4194304.0f - 2.0f;
}

__device__ float* entry(Row row, unsigned long long token) {
  return row.cache + (token * gridDim.y + blockIdx.y) * 2 * WIDTH;
}

__device__ void append(Row row, unsigned token) {
  entry(row, token)[threadIdx.x] = feature(row.id, token, blockIdx.y, KEY, threadIdx.x);
  entry(row, token)[WIDTH + threadIdx.x] = feature(row.id, token, blockIdx.y, VALUE, threadIdx.x);
}

// A block for each token and head.
extern "C" __global__ void prefill(float* cache, unsigned long long id) {
  append(Row{cache, gridDim.x, id}, blockIdx.x);
}

// A block for each row and head. Each warp takes every fourth token, with a running softmax.
extern "C" __global__ void decode(const Row* rows, float* output) {
  __shared__ float tops[WARPS], totals[WARPS], sums[WARPS][WIDTH];
  Row row = rows[blockIdx.x];
  if (row.tokens == 0) return;
  append(row, row.tokens - 1);
  __syncthreads();

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float query[EACH], sum[EACH] = {}, top = -1e30f, total = 0;
  for (int i = 0; i < EACH; ++i) {
    query[i] = feature(row.id, row.tokens - 1, blockIdx.y, QUERY, lane + 32 * i);
  }
  for (unsigned token = warp; token < row.tokens; token += WARPS) {
    const float* key = entry(row, token) + lane;
    float score = 0;
    for (int i = 0; i < EACH; ++i) score += query[i] * key[32 * i];
    for (int far = 16; far > 0; far /= 2) score += __shfl_xor_sync(~0u, score, far);
    score *= rsqrtf(WIDTH);
    float next = fmaxf(top, score), kept = expf(top - next), weight = expf(score - next);
    for (int i = 0; i < EACH; ++i) sum[i] = sum[i] * kept + weight * key[WIDTH + 32 * i];
    total = total * kept + weight;
    top = next;
  }
  for (int i = 0; i < EACH; ++i) sums[warp][lane + 32 * i] = sum[i];
  if (lane == 0) tops[warp] = top, totals[warp] = total;
  __syncthreads();

  float all = 0, mine = 0;
  for (int w = 0; w < WARPS; ++w) top = fmaxf(top, tops[w]);
  for (int w = 0; w < WARPS; ++w) {
    all += totals[w] * expf(tops[w] - top);
    mine += sums[w][threadIdx.x] * expf(tops[w] - top);
  }
  output[(blockIdx.x * gridDim.y + blockIdx.y) * WIDTH + threadIdx.x] = mine / all;
}
